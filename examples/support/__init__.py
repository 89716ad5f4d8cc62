"""Data and models that the examples and the studies share."""
