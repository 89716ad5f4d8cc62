"""Experiments that run through the public package. ``python -m bench.studies`` lists them.

Each public module here is a study, and defines ``STUDY``, a ``_study.Study``.
"""
