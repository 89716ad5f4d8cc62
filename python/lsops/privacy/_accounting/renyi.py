"""``dp-accounting``'s Renyi bound."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, rdp

from .history import History, count

_ROUNDING = 1e-12  # of one step's divergence; the library takes one that rounds to 0 for no loss


def best(history: History, delta: float, orders: Sequence[float]) -> tuple[float, float]:
    """The least epsilon at any of the orders, and that order."""
    accountant = rdp.RdpAccountant(orders)
    with _without_logging():
        for z, q, steps in history:
            accountant.compose(PoissonSampledDpEvent(q, GaussianDpEvent(z)), steps)
    divergences = accountant.rdp.clip(min=0) + _ROUNDING * count(history)
    epsilon, order = rdp.compute_epsilon(orders, divergences, delta)
    return float(epsilon), order


@contextlib.contextmanager
def _without_logging() -> Iterator[None]:
    """The library logs each order that it leaves out, and would set up the root logger for that."""
    logger, handler, nothing = logging.getLogger("absl"), logging.NullHandler(), logging.Filter("-")
    logger.addFilter(nothing)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logger.removeFilter(nothing)
