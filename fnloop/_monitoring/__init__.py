"""Services that watch a live run from outside: for hangs, and for signals."""
