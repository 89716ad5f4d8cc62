"""One-pass private training of a model that ``fully_shard`` has sharded.

The ``recorder`` follows the whole parameters that FSDP's ``units`` gather for a moment. They get no
``.grad``, so FSDP reduces nothing. The ``clipper`` finds each example's norm on its own rank. The
``sums`` are then formed a layer at a time and scattered, and each of the ``ranks`` adds noise to
its own shard. They keep in ``lockstep``, although their batches differ.
"""
