"""What every call of the loss has in common, on either route."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._sharding import layout
from .._randomness import Generators
from .model_state import Snapshot
from .one_pass.recorder import Recorder
from .one_pass.state import stores_data
from .one_pass.tracking import functions
from .one_pass.tracking.table import CASTS, name_of, rule_for

TRIAL = b"of a pass that adds nothing"  # a seed
_Item = TypeVar("_Item")


class Pace:
    """How a process keeps in step with others. One that holds the whole model needs none of it."""

    is_sharded = False

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        """Goes around all passes of a step."""
        return contextlib.nullcontext()

    def any(self, flag: bool) -> bool:
        return flag

    def first(self, error: Exception | None) -> Exception | None:
        """The error of the first process that has one."""
        return error

    def stand_for(self, params: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """The optimizer's parameters, by the tensors that a forward pass uses for them."""
        return dict(zip(params, params, strict=True))

    def after_pass(self, has_failed: bool) -> None:
        """Leave the model as it is between passes."""

    def after_round(self) -> None:
        """Each process has added its clipped units, or had none."""

    def in_turn(self, items: Iterable[_Item]) -> Iterator[_Item | None]:
        """The items, and then None for as long as another process has more."""
        remaining = iter(items)
        while self.any((item := next(remaining, None)) is not None):
            yield item

    def agree(self, error: Exception | None) -> None:
        """Raise an error on every process if any has one."""
        if (found := self.first(error)) is not None:
            raise found


class Passes:
    """Gives each pass a secret seed, and the model in the state in which the step found it.

    Args:
        seed_of: Gives the seed of a step's pass, by its number.

    Attributes:
        start: The model as the step found it.
        expected: If passes change the model, what one on blank data has left.
        refusal: The error, if a pass has left other values than that.
        row_bytes: Each row's terms in the latest pass, if that had checkpoints.
    """

    start: Snapshot
    row_bytes, has_run = 0.0, False

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        pace: Pace,
        seed_of: Callable[[int], bytes],
    ) -> None:
        self.model, self.loss, self.pace, self._seed_of = model, loss, pace, seed_of
        self.generators = Generators(model, loss)
        self.expected: Snapshot | None = None
        self.refusal: Exception | None = None
        self.params: list[Tensor] = []
        self.device = torch.device("cpu")

    @contextlib.contextmanager
    def attempt(self, start: Snapshot) -> Iterator[None]:
        """Goes around the passes that are to give a step's sum."""
        self.start, self._numbers = start, itertools.count()
        try:
            yield
        finally:
            del self.start
            self.expected = self.refusal = None

    def spare_seed(self) -> bytes:
        """A secret one that leaves the others' as they are."""
        return self._seed_of(-1)

    @contextlib.contextmanager
    def one(self, seed: bytes | None = None) -> Iterator[bytes]:
        """Goes around a forward pass and its backward pass. One that counts takes a new seed."""
        seed = seed or self._seed_of(next(self._numbers))
        self.generators.seed(seed)
        self.has_run = True
        try:
            yield seed
        except BaseException:
            self.pace.after_pass(has_failed=True)
            if self.expected is not None:
                self.start.restore()
            raise
        self.pace.after_pass(has_failed=False)
        self.start.drop_new_tables()
        if self.expected is not None:
            if (tensor := self.expected.differing()) is not None:
                self.note_stored(tensor)
            self.start.restore()

    def note_stored(self, tensor: Tensor, remark: str = "") -> None:
        named = (*self.model.named_parameters(), *self.model.named_buffers())
        name = next((name for name, each in named if each is tensor), "outside the model")
        self.refusal = self.refusal or stores_data(name, tensor, remark)

    def before(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """To be shown each torch function that a forward pass calls."""
        if not self.pace.is_sharded:  # where a write reaches only a passing copy
            self.start.before(func, args, kwargs)
        elif _differentiates_shard(func, args):  # which would start collectives of its own
            raise NotImplementedError(
                "the loss uses a weight outside its layer, where FSDP has only a shard of it; for "
                "a penalty, use weight_decay"
            )

    def losses(self, batch: Any) -> Tensor:
        losses = self.loss(self.model, batch)
        if not (isinstance(losses, Tensor) and losses.is_floating_point()):
            raise TypeError(
                "loss(model, batch) must return a tensor of floats, with one loss for each row, "
                f"got {getattr(losses, 'dtype', type(losses).__name__)}"
            )
        return losses


@contextlib.contextmanager
def grads_set_aside(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Keep the raw gradients of a backward pass from staying in ``.grad``."""
    kept = [(leaf, leaf.grad) for leaf in leaves]
    try:
        for leaf, _ in kept:
            leaf.grad = None
        yield
    finally:
        for leaf, grad in kept:
            leaf.grad = grad


def _differentiates_shard(func: Any, args: Sequence[Any]) -> bool:
    is_followed = torch.is_grad_enabled() and any(map(layout.is_sharded, args))
    is_known = is_followed and rule_for(func) is not functions.unknown
    is_cast = name_of(func) in {*CASTS, "data"}
    return is_known and not is_cast and any(layout.is_sharded(a) and a.requires_grad for a in args)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    signs = "out of memory", "can't allocate memory", "ALLOC_FAILED"
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
