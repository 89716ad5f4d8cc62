"""Many softmax regressions trained at once, through the batched solve.

The models see the same batches and the same draws of noise, so each ends where it would alone,
under ``LSSGD`` or ``LSAdam``, in a plain loop or a ``PrivateRun``. One run cannot train them all,
since each has its own bound and noise multiplier.

An example's gradient is the outer product of its residual r = p - y with (x, 1). So its norm, in
L1 or L2, is |r| |(x, 1)|, and a clipped sum is one matrix product.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import lsops
from examples.support.data import CLASSES

STRATEGY_I, STRATEGY_II = "noise_then_smooth", "smooth_then_noise"


@dataclass(frozen=True)
class Member:
    """One model's hyperparameters. All but the first two are for private training."""

    sigma: float
    lr: float
    noise_multiplier: float = 0.0
    bound: float = 1.0


@dataclass(frozen=True)
class Privacy:
    noise: lsops.NoiseStream
    expected_batch_size: float
    mechanism: str = "gaussian"
    strategy: str = STRATEGY_I


class Ensemble:
    """Softmax regressions on the rows of ``features``, which start from zero.

    The weight and the bias are each smoothed as one ring. With ``image_shape``, each class's
    weights are instead smoothed as an image with free edges, and the bias is not smoothed.
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        members: Sequence[Member],
        privacy: Privacy | None = None,
        adam: bool = False,
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self._features, self._privacy = features, privacy
        self._targets = torch.nn.functional.one_hot(labels, CLASSES).to(features)
        # Each model is kept divided by its learning rate, so that one update serves them all.
        self._weight = features.new_zeros(len(members), CLASSES, features.shape[1])
        self._bias = features.new_zeros(len(members), CLASSES)
        self._grads = torch.zeros_like(self._weight), torch.zeros_like(self._bias)
        self._weight.grad, self._bias.grad = self._grads
        self._adam = torch.optim.Adam([self._weight, self._bias], fused=True) if adam else None
        self._lrs = features.new_tensor([m.lr for m in members]).view(-1, 1, 1)
        self._bounds = features.new_tensor([m.bound for m in members]).view(-1, 1)
        self._scales = features.new_tensor([m.noise_multiplier * m.bound for m in members])
        self._stretches = list(_stretches([m.sigma for m in members]))
        if image_shape:
            smoothed = [self._grads[0].unflatten(2, image_shape)]
            self._geometry = {"dim": (2, 3), "boundary": "reflect"}
        else:
            smoothed, self._geometry = [grad.flatten(1) for grad in self._grads], {}
        self._solves = [(sigma, g[models]) for sigma, models in self._stretches for g in smoothed]
        self._norm = 1 if privacy and privacy.mechanism == "laplace" else 2
        self._grams = {}
        if privacy:
            self._lengths = (features.norm(self._norm, 1) ** self._norm + 1) ** (1 / self._norm)
        if privacy and privacy.strategy == STRATEGY_II:
            if self._norm == 1:
                raise ValueError("a smoothed gradient's L1 norm has no closed form")
            if image_shape:
                raise ValueError("Strategy II's norms are computed for flat rings only")
            self._grams = {sigma: _grams(features, sigma) for sigma, _ in self._stretches}

    def parameters(self) -> tuple[Tensor, Tensor]:
        """Weights, (models, classes, features), and biases, (models, classes)."""
        return self._lrs * self._weight, self._lrs[:, 0] * self._bias

    def evaluate(self, features: Tensor, labels: Tensor) -> tuple[list[float], list[float]]:
        """Each model's mean loss, and its accuracy in percent."""
        logits = self._logits(features)
        losses = -logits.log_softmax(1).gather(1, labels.expand(len(logits), 1, -1))
        right = (logits.argmax(1) == labels).sum(1).tolist()
        return losses.mean((1, 2)).tolist(), [100 * count / len(labels) for count in right]

    def step(self, rows: Tensor, lr_factor: float = 1.0) -> None:
        """One step on these rows, with every learning rate multiplied by ``lr_factor``."""
        features = self._features.index_select(0, rows)
        residuals = self._logits(features).softmax(1)  # (models, classes, batch)
        residuals -= self._targets.index_select(0, rows).T
        privacy = self._privacy
        if privacy:
            factors = (self._bounds / (self._norms(residuals, rows) + 1e-6)).clamp_(max=1)
            residuals *= factors.unsqueeze(1)
        torch.mm(residuals.flatten(0, 1), features, out=self._grads[0].flatten(0, 1))
        torch.sum(residuals, 2, out=self._grads[1])

        if privacy and privacy.strategy == STRATEGY_I:
            self._add_noise(privacy)
        self._smooth()
        if privacy and privacy.strategy == STRATEGY_II:
            self._add_noise(privacy)

        count = privacy.expected_batch_size if privacy else len(rows)
        if self._adam:
            torch._foreach_div_(self._grads, count)
            self._adam.param_groups[0]["lr"] = lr_factor
            self._adam.step()
        else:
            torch._foreach_add_((self._weight, self._bias), self._grads, alpha=-lr_factor / count)

    def _logits(self, features: Tensor) -> Tensor:
        logits = torch.addmm(self._bias.view(-1, 1), self._weight.flatten(0, 1), features.T)
        return logits.view(*self._bias.shape, len(features)).mul_(self._lrs)

    def _norms(self, residuals: Tensor, rows: Tensor) -> Tensor:
        """The norm that each model clips for each example."""
        sizes = residuals.abs().sum(1) if self._norm == 1 else residuals.square().sum(1).sqrt()
        norms = sizes * self._lengths[rows]
        for sigma, models in self._stretches if self._grams else ():
            r = residuals[models].permute(2, 0, 1).contiguous()
            norms[models] = (r @ self._grams[sigma][rows] * r).sum(2).T.sqrt()
        return norms

    def _smooth(self) -> None:
        for sigma, grads in self._solves:
            lsops.solve(grads, sigma, out=grads, **self._geometry)

    def _add_noise(self, privacy: Privacy) -> None:
        draw = privacy.noise.laplace if self._norm == 1 else privacy.noise.normal
        for grad in self._grads:
            grad.flatten(1).addcmul_(self._scales[:, None], draw(grad[0].numel(), dtype=grad.dtype))


def _stretches(sigmas: Sequence[float]) -> Iterator[tuple[float, slice]]:
    """The runs of neighbours that share a sigma above 0."""
    start = 0
    for sigma, group in itertools.groupby(sigmas):
        stop = start + len(list(group))
        if sigma:
            yield sigma, slice(start, stop)
        start = stop


def _grams(features: Tensor, sigma: float) -> Tensor:
    """For each example, the matrix M for which r^T M r is its smoothed gradient's squared norm.

    The smoothed gradient is the sum over classes k of r_k A^-1 (e_k x), and these vectors are
    rotations of one another by whole rows of the weight. So one solve gives all their products.
    """
    classes = torch.arange(CLASSES, device=features.device)
    rotations = (classes[:, None] + classes) % CLASSES
    lags = []
    for chunk in features.split(128):
        rings = torch.nn.functional.pad(chunk, (0, (CLASSES - 1) * chunk.shape[1]))
        rows = lsops.solve(rings, sigma).view(len(chunk), CLASSES, -1)
        lags.append((rows @ rows.mT)[:, classes[:, None], rotations].sum(1))
    bias = lsops.solve(torch.eye(CLASSES).to(features), sigma)
    return torch.cat(lags)[:, (classes - classes[:, None]) % CLASSES] + bias @ bias
