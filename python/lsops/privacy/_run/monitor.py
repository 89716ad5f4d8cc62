"""Statistics of training that are released with each step's gradient, under the same count."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._clipped_sum import ClippedSum
from .._clipping.tally import Tally
from .._distributed.ranks import Ranks
from .._noise_source import NoiseSource
from .._plan import Plan

MORE_NOISE = 1.019  # on the gradient, which leaves the rest of a unit's sensitivity to the monitor
# Each unit gives four values in [-1, 1], which divide that rest in these proportions: its loss
# within a window, the size of that, and whether its norm is above the median, and above the bound.
_SHARES = (0.36, 0.26, 0.19, 0.19)
_FIRST_WIDTH = 16.0  # of the window, to each side: enough for an untrained cross entropy
_FILL = 0.125  # the mean size of a loss within it, which cuts off little of a long tail
_READABLE = 0.015  # the noise in an average, over the window's width
_MOST_STEPS = 256  # in an average
_RANGE = 28.0  # of a logarithm, to each side of its start


@dataclass(frozen=True)
class Statistics:
    """Private estimates for the latest ``steps`` steps, over the units that were drawn.

    Attributes:
        loss: The mean. A loss counts as at most about eight mean deviations away from it.
        loss_error: The standard deviation of the noise in ``loss``.
        clipped_share: None under automatic clipping, which rescales every gradient.
        median_grad_norm: Before clipping. It follows the median over some tens of steps.
    """

    loss: float
    loss_error: float
    clipped_share: float | None
    median_grad_norm: float
    steps: int


@dataclass
class _Follower:
    """Moves a logarithm to where a noisy signal is zero, in smaller steps each time it turns."""

    offset: float = 0.0
    turns: int = 0
    last: float = 0.0

    def move(self, signal: float, noise: float) -> None:
        self.turns += signal * self.last < 0
        step = signal * max(1 / (1 + self.turns), 0.1) / max(1.0, 2 * noise)
        self.offset, self.last = min(max(self.offset + step, -_RANGE), _RANGE), signal


class Monitor:
    """All that it keeps has been released. Where it looks in a step depends only on that.

    Attributes:
        tally: For the clipping to fill.
    """

    def __init__(self, plan: Plan, total: ClippedSum, ranks: Ranks, source: NoiseSource) -> None:
        self._plan, self._total, self._ranks, self._source = plan, total, ranks, source
        self._shares, self._first_bound = total.bounds, total.bounds.sensitivity
        self.tally = total.tally = Tally(power := 2 if plan.mechanism == "gaussian" else 1)
        self._weights = [(share * (1 - MORE_NOISE**-power)) ** (1 / power) for share in _SHARES]
        self._deviation = 1.0 if power == 2 else math.sqrt(2)  # of a draw of scale 1
        self._centre, self._width, self._steps = 0.0, _FIRST_WIDTH, 0
        self._median, self._bound = _Follower(), _Follower()
        # For each step, the loss, its noise, and the share that was clipped.
        self._recent = collections.deque[Sequence[float]](maxlen=_MOST_STEPS)
        self._window = 1

    def _follow_bound(self) -> None:
        if self._plan.clipping == "adaptive":
            bound = self._first_bound * math.exp(self._bound.offset)
            self._total.bounds = self._shares.scaled_to(bound)

    def _usual_share(self) -> tuple[float, float]:
        """The clipped share that a unit votes against, and the most by which it can differ.

        The votes are divided by the nominal batch size, so a missing unit counts as that share.
        """
        share = 1 - self._plan.quantile
        if self._plan.clipping == "fixed" and (found := self.statistics()):
            share = share if found.clipped_share is None else found.clipped_share
        return share, max(share, 1 - share)

    def sums(self, units: int) -> Tensor:
        """This rank's sums, each of which one of the step's units can move by at most 1."""
        tally = self.tally
        losses, norms, excesses = map(_joined, (tally.losses, tally.norms, tally.excesses))
        tally.clear()
        if max(len(losses), len(norms)) > units:
            raise RuntimeError("the monitor has seen a unit twice, so the step is not released")
        within = ((losses - self._centre) / self._width).nan_to_num(0, 0, 0).clamp(-1, 1)
        above = (norms - math.exp(self._median.offset)).nan_to_num(0).sign()
        share, span = self._usual_share()
        clipped = ((excesses > 1).double() - share) / span
        return torch.stack([each.sum() for each in (within, within.abs(), above, clipped)])

    def release(self, sums: Tensor, multiplier: float, position: int) -> None:
        """Add the noise for a step that has been counted, and learn from the result."""
        weights, size = sums.new_tensor(self._weights), self._plan.batch_size
        own = sums * weights
        if self._ranks.rank == 0:
            self._source.seek(position, own.device)
            self._source.add_to([own], multiplier)
        means = sums.new_tensor(self._ranks.gather(own.tolist())).sum(0) / (weights * size)
        self._learn(means.tolist(), (self._deviation * multiplier / (weights * size)).tolist())

    def _learn(self, means: list[float], noises: list[float]) -> None:
        within, fill, above, clipped = means
        loss, (share, span) = self._centre + self._width * within, self._usual_share()
        if fill - 3 * noises[1] > 0.5:  # most losses lay outside the window, and so far have
            self._recent.clear()
        self._recent.append((loss, self._width * noises[0], share + span * clipped))
        self._window = max(math.ceil((noises[0] / _READABLE) ** 2), 1)
        self._steps += 1
        rate = min(0.3, _FILL**2 / (6 * noises[1] ** 2 + 1e-12))  # so that the width jitters by 30%
        self._centre += max(rate, 1 / self._steps) * (loss - self._centre)
        width = self._width * math.exp(min(max(rate * (fill / _FILL - 1), -1), 1.5))
        self._width = min(max(width, 1e-12, 1e-6 * abs(self._centre)), 1e30)
        self._median.move(above, noises[2])
        if self._plan.clipping == "adaptive":
            self._bound.move(2 * span * clipped, 2 * span * noises[3])
            self._follow_bound()

    def statistics(self) -> Statistics | None:
        if not self._recent:
            return None
        losses, noises, shares = zip(*list(self._recent)[-self._window :], strict=True)
        share = min(max(sum(shares) / len(shares), 0.0), 1.0)
        return Statistics(
            loss=sum(losses) / len(losses),
            loss_error=math.hypot(*noises) / len(losses),
            clipped_share=None if self._plan.max_grad_norm is None else share,
            median_grad_norm=math.exp(self._median.offset),
            steps=len(losses),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss": [self._centre, self._width, self._steps, self._window],
            "median": list(vars(self._median).values()),
            "bound": list(vars(self._bound).values()),
            "first_bound": self._first_bound if self._plan.clipping == "adaptive" else 0.0,
            "recent": list(map(list, self._recent)),
        }

    @staticmethod
    def checked(state: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        if not state:
            return None
        try:
            rows = [state["loss"][1:], state["median"], state["bound"], *state["recent"]]
            is_whole = (
                torch.tensor(rows, dtype=torch.float64).isfinite().all() and len(rows[0]) == 3
            )
            is_whole = is_whole and min(rows[0][0], rows[0][2]) > 0 <= rows[0][1]
            is_whole = is_whole and 0 <= state["first_bound"] < math.inf
        except (KeyError, TypeError, ValueError):
            is_whole = False
        if not is_whole:
            raise ValueError("the saved monitor is damaged; load an earlier checkpoint")
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._centre, self._width, self._steps, self._window = state["loss"]
        self._median, self._bound = _Follower(*state["median"]), _Follower(*state["bound"])
        self._first_bound = state["first_bound"] or self._first_bound
        self._recent = collections.deque(state["recent"], _MOST_STEPS)
        self._follow_bound()


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts).cpu().double() if parts else torch.empty(0, device="cpu").double()
