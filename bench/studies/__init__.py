"""Experiments that run through the public package. ``python -m bench.studies`` lists them.

A module here becomes a study by defining ``STUDY``, a ``_study.Study``.
"""
