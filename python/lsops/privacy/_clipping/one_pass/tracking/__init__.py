"""Where the examples of a function's operands are in its result.

The answer comes from what the function does, and never from sizes that happen to agree. ``table``
gives each function its rule, from ``functions``, ``products`` or ``losses``.
"""
