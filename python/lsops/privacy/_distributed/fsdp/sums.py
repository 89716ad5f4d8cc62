"""A clipped sum of which each rank holds its own rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from ...._ops import staging
from ...._sharding import layout
from ..._clipped_sum import ClippedSum
from ..._clipping.one_pass.terms import Dense, Gradient, Weights
from ..._clipping.one_pass.weighing import by_bound, of_units, weigh

Part = dict[Tensor, tuple[Gradient, Weights]]  # a part of a batch, with its clipping factors

_BUCKET = 1 << 22  # elements of small parameters that share a collective
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class ShardedSum(ClippedSum):
    """``rows`` and ``sensitivity`` are of this rank's examples, and the tensors of all ranks'.

    Every rank's buffers have the size of a full shard's, so that all draw as much noise.

    Attributes:
        parts: This rank's clipped examples that wait for ``scatter``.
        rounds: How often the ranks have scattered into the sums.
    """

    parts: list[Part]
    rounds: int

    def _check(self, param: Tensor) -> None:
        if not layout.is_sharded(param) or not param.is_floating_point():
            raise TypeError(
                f"a trainable parameter of shape {tuple(param.shape)} and type {param.dtype} is "
                "not real, or FSDP has not sharded it; freeze it"
            )

    def _extent(self, param: Tensor) -> tuple[int, torch.Size]:
        return layout.room(param), layout.local(param).shape

    def as_grad(self, param: Tensor, values: Tensor) -> Tensor:
        return layout.sharded_like(param, values.to(param.dtype))

    def add_terms(
        self, found: dict[Tensor, Gradient], scale: float, size: int, rows: int = 1
    ) -> None:
        """An example's terms are whole on its own rank, so its norm needs no exchange."""
        gradients = {param: own for param, own in found.items() if param in self.of}
        found.clear()
        gradients = of_units(gradients, size, rows)
        self._sharpen_terms(gradients)
        part: Part = {}
        norms = []
        for together, bound in by_bound(gradients, self.bounds) if gradients else ():
            weights = weigh(together, bound, self.bounds.is_automatic, scale, size, self.buffers[0])
            part.update((param, (gradient, weights)) for param, gradient in together.items())
            norms.append((weights.norms, bound))
        if self.tally is not None and norms:
            self.tally.add_norms(norms)
        self.parts.append(part)
        self.note(size, self.bounds.sensitivity)

    def add_examples(self, params: list[Tensor], samples: list[Tensor]) -> None:
        found = {}
        for param, values in zip(params, samples, strict=True):
            found[param] = Gradient(param.shape, values.dtype)
            found[param].add(Dense(values))
        self.add_terms(found, 1, len(samples[0]))

    def discard(self) -> None:
        super().discard()
        self.parts, self.rounds = [], 0

    def drop_stand_in(self) -> None:
        self.parts = []

    @property
    def is_due(self) -> bool:
        """Whether parts wait. A lone row stays here until the ledger says that it is an example."""
        return bool(self.parts) and self.rows != 1

    def scatter(self, group: Any, takes_lone_row: bool = False) -> None:
        """Add all ranks' parts to each one's rows. Only one bucket's sums are whole at a time."""
        parts, size = [], group.size()
        if self.is_due or takes_lone_row:
            parts, self.parts = self.parts, []
        for bucket in self._buckets():
            wholes = [self._whole(param, parts, size).view(size, -1) for param in bucket]
            joined = torch.cat(wholes, 1) if len(wholes) > 1 else wholes[0]
            del wholes
            own = joined.new_empty(joined.shape[1])
            _reduce_scatter(own, joined.view(-1), group=group)
            del joined
            for param, rows in zip(bucket, own.split(list(map(layout.room, bucket))), strict=True):
                total = self.of[param].view(-1)
                (total.add_ if self.rounds else total.copy_)(rows[: len(total)])
        self.rounds += 1

    def _buckets(self) -> Iterator[list[Tensor]]:
        bucket: list[Tensor] = []
        elements = 0
        for param in self.params:
            if not param.numel():
                continue
            is_full = elements + param.numel() > _BUCKET
            if bucket and (is_full or self.of[param].dtype != self.of[bucket[0]].dtype):
                yield bucket
                bucket, elements = [], 0
            bucket.append(param)
            elements += param.numel()
        if bucket:
            yield bucket

    def _whole(self, param: Tensor, parts: list[Part], size: int) -> Tensor:
        """This rank's clipped sum for a parameter, padded to full shards. It frees the terms."""
        found = [part.pop(param) for part in parts if param in part]
        dtype = self.of[param].dtype
        formed = found[0][0].dtype if found else dtype
        padded = staging.large_empty(size * layout.room(param), formed, self.device)
        padded[param.numel() if found else 0 :].zero_()
        whole = padded[: param.numel()]
        for index, (gradient, weights) in enumerate(found):
            gradient.add_to(whole.view(param.shape), weights, index == 0)
        return padded.to(dtype)
