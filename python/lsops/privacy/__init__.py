"""Differentially private training, and the classic mechanisms."""

from ._audit import AuditResult, audit
from ._convex import LinearClassifier, objective_perturbation, output_perturbation
from ._engine import PrivacyEngine
from ._mechanisms import gaussian_mechanism, gaussian_std, laplace_mechanism
from ._optimizer import DPLSSGD, PrivateOptimizer

__all__ = [
    "DPLSSGD",
    "AuditResult",
    "LinearClassifier",
    "PrivacyEngine",
    "PrivateOptimizer",
    "audit",
    "gaussian_mechanism",
    "gaussian_std",
    "laplace_mechanism",
    "objective_perturbation",
    "output_perturbation",
]
