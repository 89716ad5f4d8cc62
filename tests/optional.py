"""Reference packages that a GPU host may lack."""

import importlib
import os

import pytest


def require(name):
    """The module. Without it the test is skipped, except in CI, where it fails."""
    if os.environ.get("CI", "").lower() in ("1", "true"):
        return importlib.import_module(name)
    return pytest.importorskip(name)
