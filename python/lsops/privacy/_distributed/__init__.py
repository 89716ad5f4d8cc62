"""Private training on several processes: DDP in ``ranks``, and FSDP in ``fsdp``."""
