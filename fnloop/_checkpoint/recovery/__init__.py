"""`recover`: noticing a bad batch, testing whether it is to blame, and going on without it."""
