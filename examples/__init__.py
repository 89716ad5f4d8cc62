"""Runnable examples. Without this file, the top-level ``examples`` that Opacus installs wins."""
