"""Which units each step gets."""
