"""The one-run canary audit of Steinke, Nasr and Jagielski (2023), on a private optimizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import optimize, special, stats
from torch import Tensor
from torch.nn import Parameter

from ... import _checks
from ..._noise import NoiseStream
from ..._smoothing import Smoothing
from .._accounting import accountants, budget
from .._engine.optimizer import PrivateOptimizer
from .._sharpening import sharpeners
from .mechanisms import stream_or_new

_LOUDNESS = 100  # a canary's gradient over the clip bound, so that a missing clip shows


@dataclass(frozen=True)
class AuditResult:
    """What an audit found. A lower bound above the claim is evidence of a privacy fault.

    Attributes:
        epsilon_lower_bound: With the audit's confidence, the run's true epsilon is at least this.
        epsilon_claimed: What ``PrivacyEngine`` would report for the run.
        guesses: How many canaries the audit guessed to be in or out.
        correct: How many of those guesses were right.
    """

    epsilon_lower_bound: float
    epsilon_claimed: float
    guesses: int
    correct: int


def audit(
    make_optimizer: Callable[[list[Parameter]], PrivateOptimizer],
    *,
    delta: float,
    steps: int = 1,
    sample_rate: float = 1.0,
    canaries: int = 1000,
    guesses: int = 100,
    confidence: float = 0.95,
    layers: int = 1,
    device: torch.device | str = "cpu",
    noise: NoiseStream | None = None,
) -> AuditResult:
    """Bound a private optimizer's epsilon from below, by attacking one run of it.

    A fair coin puts each canary, an example with a huge gradient in a direction of its own, in or
    out of the data set. The audit steps the optimizer on them, and guesses the coins from the
    final weights. Privacy limits how many of those guesses can be right.

    Args:
        make_optimizer: Builds the optimizer on the parameters that it is given.
        delta: For both the bound and the claim. It can be 0 with Laplace noise.
        sample_rate: The chance that an included canary is in a step's batch.
        canaries: Memory and time grow with its square.
        guesses: At most ``canaries``. Half go to the highest scores and half to the lowest.
        layers: How many parameters there are. Each canary has a gradient in all of them.
        noise: The audit's own coins; the optimizer keeps its own stream.
    """
    steps = _checks.count("steps", steps)
    layers = _checks.count("layers", layers)
    guesses = _checks.count("guesses", guesses)
    canaries = _checks.count("canaries", canaries, minimum=guesses)
    confidence = _checks.probability("confidence", confidence)
    sample_rate = _checks.chance("sample_rate", sample_rate)
    coins = stream_or_new(noise)
    params = [
        Parameter(torch.zeros(canaries, dtype=torch.float32, device=device)) for _ in range(layers)
    ]
    optimizer = make_optimizer(list(params))
    if not isinstance(optimizer, PrivateOptimizer):
        raise TypeError(
            f"make_optimizer must return a PrivateOptimizer, got {type(optimizer).__name__}"
        )
    if set(optimizer.params) != set(params):
        raise ValueError("make_optimizer must optimize exactly the parameters that it is given")
    delta = budget.check_delta("delta", delta, optimizer.mechanism)

    included = _flip(coins, canaries, 0.5)
    accountant = accountants.create("prv", optimizer.mechanism)
    for _ in range(steps):
        accountant.step(noise_multiplier=optimizer.noise_multiplier, sample_rate=sample_rate)
        _step(optimizer, params, included & _flip(coins, canaries, sample_rate))

    ranked = included[_scores(optimizer).cpu().argsort()]
    outs = guesses // 2
    correct = int((~ranked[:outs]).sum() + ranked[canaries - (guesses - outs) :].sum())
    return AuditResult(
        epsilon_lower_bound(canaries, guesses, correct, delta, confidence),
        budget.epsilon(accountant, delta, layers * canaries, {}),
        guesses,
        correct,
    )


def _flip(coins: NoiseStream, count: int, chance: float) -> Tensor:
    return coins.normal(count, dtype=torch.float64).cpu() < float(special.ndtri(chance))


def _step(optimizer: PrivateOptimizer, params: Sequence[Parameter], batch: Tensor) -> None:
    """Step on the canaries in the mask ``batch``. Canary i adds to element i of each sum."""
    spikes = torch.diag(params[0].new_full(batch.shape, _LOUDNESS * optimizer.max_grad_norm))[batch]
    optimizer.zero_grad()
    for group in optimizer.param_groups:
        samples = [spikes.clone() for _ in group["params"]]
        if optimizer.strategy != "noise_then_smooth":
            samples = _unfiltered(optimizer, group, samples, 1)
        for param, sample in zip(group["params"], samples, strict=True):
            param.grad_sample = sample
    optimizer.step()


def _scores(optimizer: PrivateOptimizer) -> Tensor:
    """How far the weights moved the way that each canary would push them."""
    scores: list[Tensor] = []
    for group in optimizer.param_groups:
        sign = 1 if group.get("maximize") else -1
        moves = [sign * param.detach() for param in group["params"]]
        if optimizer.strategy != "smooth_then_noise":
            moves = _unfiltered(optimizer, group, moves, 0)
        scores += moves
    return torch.stack(scores).sum(dim=0)


def _unfiltered(
    optimizer: PrivateOptimizer, group: dict[str, Any], tensors: list[Tensor], batch_dims: int
) -> list[Tensor]:
    """What the group's smoothing or sharpening turns into these tensors."""
    if optimizer.strategy != "sharpen":
        return Smoothing.of(group).multiply(tensors, batch_dims)
    inverses, pairs = sharpeners(optimizer, -1), zip(group["params"], tensors, strict=True)
    return [inverses[param](own) if param in inverses else own for param, own in pairs]


def epsilon_lower_bound(
    canaries: int, guesses: int, correct: int, delta: float, confidence: float
) -> float:
    """The largest epsilon that ``correct`` right guesses rule out.

    Let W be binomial, with ``guesses`` trials of chance e^epsilon / (1 + e^epsilon). Under
    (epsilon, delta)-privacy, the chance of v or more right guesses is at most
    P(W >= v) + 2 canaries delta max over i >= 1 of P(v > W >= v - i) / i.
    """
    gaps = np.arange(1, correct + 1)

    def excess(epsilon: float) -> float:
        chance = special.expit(epsilon)
        nearby = stats.binom.pmf(correct - gaps, guesses, chance).cumsum() / gaps
        tail = stats.binom.sf(correct - 1, guesses, chance)
        return float(tail + 2 * canaries * delta * nearby.max(initial=0)) - (1 - confidence)

    return 0.0 if excess(0) >= 0 else float(optimize.brentq(excess, 0, 50))
