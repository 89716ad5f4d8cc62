"""Differentially private training, and the classic mechanisms."""

import sys

from . import _migrations
from ._classic.audit import AuditResult, audit
from ._classic.convex import LinearClassifier, objective_perturbation, output_perturbation
from ._classic.mechanisms import gaussian_mechanism, gaussian_std, laplace_mechanism
from ._engine.dplssgd import DPLSSGD
from ._engine.engine import PrivacyEngine
from ._engine.optimizer import PrivateOptimizer
from ._independence import check_independence
from ._losses import sequence_cross_entropy
from ._migrations import load_pickle
from ._plan import Plan
from ._planner import epsilon_for, noise_multiplier_for
from ._report import PrivacyReport
from ._run.monitor import Statistics
from ._run.run import PrivateRun

__all__ = [
    "DPLSSGD",
    "AuditResult",
    "LinearClassifier",
    "Plan",
    "PrivacyEngine",
    "PrivacyReport",
    "PrivateOptimizer",
    "PrivateRun",
    "Statistics",
    "audit",
    "check_independence",
    "epsilon_for",
    "gaussian_mechanism",
    "gaussian_std",
    "laplace_mechanism",
    "load_pickle",
    "noise_multiplier_for",
    "objective_perturbation",
    "output_perturbation",
    "sequence_cross_entropy",
]

_migrations.serve_plain_loads(sys.modules[__name__])
