"""Several processes: keeping the ranks synchronised, collectives, and DDP and FSDP2."""
