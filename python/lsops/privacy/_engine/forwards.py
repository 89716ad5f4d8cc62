"""Records the model's forward passes, and ties each to its batch and to its loss."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _torch_compat
from .._clipping import lines
from .._clipping.one_pass.axes import OF_THE_BATCH, WHOLE, Axis, Lost, Owned, by_example
from .._clipping.one_pass.call import Call
from .._clipping.one_pass.gathering import Gathered
from .._clipping.one_pass.owned.rows import as_axis
from .._clipping.one_pass.reads import Reading
from .._clipping.one_pass.recorder import Recorder
from .._clipping.one_pass.tags import CONSTANT, memory_of
from .._clipping.one_pass.taps import RUN_SERVES_IT, Taps
from .._randomness import Generators
from .experiment import USES_PADDING, Experiment, reaches_padding
from .lineage import PLAIN, Lineage
from .marks import Marked, Trace, unmarked
from .tickets import Rows

_UNSEEN_LOSS = (
    "the loss does not come from the rows of one forward pass: it joins several batches, or chunks "
    "of one, or leaves rows out, or was computed by TorchScript or outside torch. Call backward() "
    "on the loss of each forward pass; the backward passes before a step are the parts of its batch"
)
_OTHER_VIEWS = (
    "one backward() went through forward passes on different rows, which would be clipped "
    "together; call backward() after each"
)
_UNTESTED = (
    "uses the batch's number of picked rows, or its longest sequence, which only an experiment "
    "shows to be harmless; under FSDP, lsops.privacy.PrivateRun makes that"
)
_REDUCTION = {
    "mean": "the loss is a sum over the rows, but loss_reduction is 'mean', so each gradient would "
    "grow with the size of the batch; take the mean over the rows of each forward pass, or give "
    "make_private loss_reduction='sum'",
    "sum": "the loss is a mean over the rows, but loss_reduction is 'sum', so each gradient would "
    "shrink with the size of the batch; take the sum, or give make_private loss_reduction='mean'",
}


class Pass(NamedTuple):
    """A backward pass over ``size`` rows, which are ``rows`` if that is known."""

    size: int
    rows: Rows | None = None
    lineage: Lineage = PLAIN


@dataclass(eq=False)
class _Visit:
    """A forward pass, for its backward pass.

    Attributes:
        lost: What a hook on its outputs has found.
        tested: What it has put to an experiment, and has passed so far.
    """

    trace: Trace
    backward: int = -1
    lost: Lost | None = None
    tested: list[Any] = field(default_factory=list)


class _Noting(Reading):
    """Only notes where values of the whole batch go to Python. An experiment judges them."""

    _may_guard = False  # a branch was taken since the last pick of rows, as by ``if mask.any():``

    def _note(self, call: Call, out: Any, tag: Any) -> None:
        pass

    def _read(self, call: Call, value: Any) -> None:
        if call.size > 1:
            self.branches[lines.here(), value if type(value) is bool else -1] = []
            self._may_guard |= type(value) is bool and lines.calling_package() != "transformers"

    def _tagged(self, call: Call, out: Any, tag: Any) -> Any:
        if self._may_guard and type(tag) is Owned and tag.rows.is_ragged:
            self._may_guard = False
            self._count(tag.rows)
        return super()._tagged(call, out, tag)


class Forwards:
    """Refuses, in its backward pass, a forward pass whose examples the loop has mixed.

    Args:
        is_seeded: The run is to be repeatable, so dropout is not made secret.
        may_experiment: False where an extra forward pass would need the other ranks.
    """

    def __init__(
        self,
        recorder: Recorder,
        batch_first: bool,
        loss_reduction: str,
        is_seeded: bool,
        may_experiment: bool,
    ) -> None:
        self._recorder, self._batch_first, self._reduction = recorder, batch_first, loss_reduction
        self._is_seeded, self._may_experiment = is_seeded, may_experiment
        self._passes: list[tuple[weakref.ref[Gathered], Pass]] = []
        self._draws: Generators | None = None
        self._ruled_out: set[tuple[Any, int]] = set()  # axes of inputs that are not the examples'
        self._constants: set[Any] = set()  # the last loss's divisors that were not its batch's
        self._count = 0
        self._called = 0  # the id of the layer that is being recorded, in place of the model
        self._due: dict[Any, int] = {}  # the backward pass at which each test is repeated

    def take(self, count: int) -> list[Pass]:
        """Hand over the last so many backward passes, and forget any before them."""
        passes, self._passes = self._passes, []
        return [each for _, each in passes[len(passes) - count :]]

    def _is_due(self, test: Any) -> bool:
        return self._count >= self._due.get(test, 0)

    def takes(self, layer: nn.Module, args: tuple[Any, ...], kwargs: Any) -> bool:
        """Whether a layer's own call can be recorded.

        Only the mark shows that its input is a batch. What the script does between layers is never
        run again, for a checkpoint or on a row alone. Only a gradient at padded places shows that
        padding matters there, which misses frozen layers, and positions under left padding.
        """
        tensors = _torch_compat.tensors_in((args, kwargs))
        traces = [tensor.lsops_trace for tensor in tensors if type(tensor) is Marked]
        for padding in filter(None, (trace.padding for trace in traces)):
            if padding.left or not all(p.requires_grad for p in self._recorder.model.parameters()):
                return False
        return (
            any(trace.resolved().rows for trace in traces)
            and _torch_compat.saved_tensor_hooks() is None
            and any(param.requires_grad for param in layer.parameters())
        )

    def record_layer(
        self, layer: nn.Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        self._called = id(layer)
        try:
            return self._recorder.around(call, args, kwargs)
        finally:
            self._called = 0

    def record(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        with _torch_compat.without_subclasses():
            inputs = _arguments(args, kwargs)
            trace, known = self._trace_of(inputs)
        with unmarked([tensor for tensor, _ in known]):
            visit, recorder = _Visit(trace), self._recorder
            tags, taps = recorder.begin(trace.size, functools.partial(self._reached, visit))
            taps.cure = RUN_SERVES_IT
            taps.arguments = [weakref.ref(recorder.model), *(weakref.ref(t) for _, t in inputs)]
            reading = _Noting(recorder.params, tags, taps, (), None, not self._count)
            given = self._enter(reading, inputs, known)
            output = self._run(reading, lambda: call(*args, **kwargs))
            lineages = [t.lsops_lineage for _, t in inputs if hasattr(t, "lsops_lineage")]
            lost = self._test(visit, reading, call, (args, kwargs), given, output)
            made = [(t, lost.get(id(t), tag)) for t, tag in tags.items() if id(t) not in given]
        lineage = Lineage.merged(lineages)
        for tensor, tag in made:
            if type(tag) in OF_THE_BATCH:
                trace.mark(tensor, as_axis(tensor, tag, trace.size) or tag, lineage)
        return output

    def _trace_of(self, inputs: list[tuple[Any, Tensor]]) -> tuple[Trace, list[tuple[Tensor, Any]]]:
        """The inputs' trace, and all the marked tensors that the model may come upon."""
        marked = [tensor for _, tensor in inputs if type(tensor) is Marked]
        trace = Trace.common(marked) if marked else None
        if trace is None or (trace.rows is None and trace.is_used):  # an earlier pass's outputs
            trace = Trace(self._batch_size(inputs))
            return trace, [(tensor, _EARLIER) for tensor in marked]
        return trace, [*trace.own(), *((tensor, trace.tags.get(tensor)) for tensor in marked)]

    def _batch_size(self, inputs: list[tuple[Any, Tensor]]) -> int:
        first = next((tensor for _, tensor in inputs if tensor.ndim), None)
        if first is None:
            raise ValueError(
                "one-pass clipping found no tensor among the model's arguments, and so no batch; "
                "give the model its examples as tensors, or in lists, dicts or dataclasses of "
                f"them. {RUN_SERVES_IT}"
            )
        return first.shape[0 if self._batch_first or first.ndim < 2 else 1]

    def _enter(
        self, reading: Reading, inputs: list[tuple[Any, Tensor]], known: list[tuple[Tensor, Any]]
    ) -> dict[int, Any]:
        """Tag what the model is given, and return the tags by the tensors' ids."""
        given, size = {id(tensor): tag for tensor, tag in known}, reading.taps.size
        for tensor, tag in known:
            self._recorder.enter(reading, tensor, tag)
        is_first = not known
        for place, tensor in inputs:
            is_marked = hasattr(tensor, "lsops_trace")
            if tensor.ndim and not is_marked:
                given[id(tensor)] = self._axis(place, tensor, size, is_first)
                self._recorder.enter(reading, tensor, given[id(tensor)])
                is_first = False
            if _may_be_reused(tensor, is_marked):
                reading.taps.reused.add(id(memory_of(tensor)))
        return given

    def _axis(self, place: Any, tensor: Tensor, size: int, is_first: bool) -> Any:
        """An unmarked input's tag. One that has ever lacked the batch's size is a constant."""
        for dim in (0,) if self._batch_first else (1, 0)[tensor.ndim < 2 :]:
            if tensor.shape[dim] != size:
                self._ruled_out.add(((self._called, place), dim))
            elif is_first or ((self._called, place), dim) not in self._ruled_out:
                return Axis(dim) if size > 1 else WHOLE
        return CONSTANT

    def _run(self, reading: Reading, call: Callable[[], Any]) -> Any:
        """Under a known seed, one more example would shift the dropout of those after it."""
        if self._is_seeded:
            return self._recorder.run(reading, call)
        model = self._recorder.model
        self._draws = self._draws or Generators(model)
        first = next(iter(self._recorder.params.values()), None)
        param = first.param if first else next(model.parameters(), None)
        run = functools.partial(self._recorder.run, reading, call)
        return self._draws.run(run, None if param is None else param.device)

    def _test(
        self,
        visit: _Visit,
        reading: Reading,
        call: Callable[..., Any],
        arguments: Any,
        given: dict[int, Any],
        output: Any,
    ) -> dict[int, Lost]:
        """By their ids, the outputs that an experiment shows to depend on other examples."""
        trace = visit.trace
        trace.numbers.is_length_kept = "length" in self._due
        reads = [branch for branch in reading.branches if self._is_due(branch)]
        guessed = (t for t in _torch_compat.tensors_in(arguments) if not hasattr(t, "lsops_trace"))
        on_rows, on_padding = ("", self._called), ("padding", self._called)
        if trace.rows and trace.size > 1 and self._is_due(on_rows):  # for all that is out of sight
            reads += [on_rows] * all(type(given.get(id(tensor))) is not Axis for tensor in guessed)
        padding = trace.padding if self._is_due(on_padding) and trace.size > 1 else None
        if reading.counts and not self._may_experiment:
            visit.lost = Lost(_UNTESTED, "the model", line=min(line for line, _ in reading.counts))
        if not (self._may_experiment and (reads or padding)):
            return {}
        outputs = _torch_compat.tensors_in(output)
        axes = list(map(reading.tags.get, outputs))
        experiment = Experiment(self._recorder.model, call, arguments, given, trace.size)
        tested: list[Any] = list(reads)
        if reads:
            rows = [row for each in reads for row in reading.branches.get(each, ())[:1]]
            experiment.on_rows(axes, reads[0][0] or lines.here(), rows)
        if padding and experiment.on_padding(padding):
            tested.append(on_padding)
        for place, (tensor, axis) in enumerate(zip(outputs, axes, strict=True)):
            if padding and place in experiment.own and type(axis) is Axis and tensor.requires_grad:
                trace.numbers.is_length_kept, self._due["length"] = True, 0
                where = axis, padding.row, *experiment.own[place]
                tensor.register_hook(functools.partial(_check_padding, visit, *where))
        visit.tested = [] if experiment.lost else tested
        pairs = enumerate(outputs)
        return {id(t): experiment.lost[place] for place, t in pairs if place in experiment.lost}

    def _reached(self, visit: _Visit, taps: Taps, part: Gathered) -> None:
        """Note a backward pass when it first comes to a forward pass, and judge its loss."""
        if visit.backward == _torch_compat.backward_id():
            return
        visit.backward, trace = _torch_compat.backward_id(), visit.trace.resolved()
        trace.is_used, verdict = True, trace.root.verdict
        this = Pass(trace.size, trace.rows, verdict.lineage if verdict else PLAIN)
        fault = self._fault(visit, trace, part)
        if self._passes and self._passes[-1][0]() is part:
            earlier = self._passes[-1][1].rows
            is_same = earlier == this.rows or (earlier and this.rows and _same(earlier, this.rows))
            fault = fault or (None if is_same else _OTHER_VIEWS)
        else:
            self._passes.append((weakref.ref(part), this))
        if fault is not None:
            taps.fault = taps.fault or ValueError(fault)
        elif taps.fault is None:
            self._count += 1
            self._due.update(dict.fromkeys(visit.tested, 4 * self._count))

    def _fault(self, visit: _Visit, trace: Trace, part: Gathered) -> str | None:
        verdict = trace.root.verdict
        if verdict is None:
            return f"at {lines.here()}, {_UNSEEN_LOSS}"
        lineage = verdict.lineage
        found = [*(tag for tag in verdict.tags if type(tag) is Lost), visit.lost]
        found += (lost for key, lost in lineage.suspects if key not in self._constants)
        for flag, lost in lineage.flags:
            if self._is_due("flags"):
                visit.tested.append("flags")
                found += [lost] * bool(flag)
            else:
                part.suspicions.append((flag, f"{lost.function} {lost.reason}"))
        if lost_ := next(filter(None, found), None):
            return _described(lost_)
        if verdict.covered != trace.covered:
            return f"at {lines.here()}, {_UNSEEN_LOSS}"
        self._constants = trace.numbers.constants | {key for key, _ in lineage.suspects}
        is_poisson = trace.rows is not None and trace.rows.ticket.is_poisson
        if is_poisson and lineage.reductions & ({"sum", "mean"} - {self._reduction}):
            return f"at {lines.here()}, {_REDUCTION[self._reduction]}"
        return None


_EARLIER = Lost(
    "left values from its batch, which this one uses, so its examples would change the gradients "
    "of others; start each batch from a fresh state",
    "an earlier forward pass",
)


def _described(lost: Lost) -> str:
    where = f"at {lost.line}, " if lost.line else ""
    return f"{where}clipping cannot bound an example's influence: {lost.function} {lost.reason}"


def _same(one: Rows, other: Rows) -> bool:
    return one.ticket == other.ticket and list(one.places) == list(other.places)


def _check_padding(
    visit: _Visit, axis: Axis, row: int, shape: torch.Size, is_left: bool, grad: Tensor
) -> None:
    own = by_example(grad, axis, visit.trace.size)[row]
    if _torch_compat.accumulates() and reaches_padding(own, shape, is_left):
        visit.lost = Lost(USES_PADDING, "the loss", line=lines.here())


def _may_be_reused(tensor: Tensor, is_marked: bool) -> bool:
    """False for a batch that is as it was made, unless it shares its memory with NumPy."""
    memory = memory_of(tensor)
    is_own = is_marked and isinstance(memory, torch.UntypedStorage) and memory.resizable()
    return tensor.requires_grad or not is_own or _torch_compat.version_or_zero(tensor) > 0


def _arguments(args: tuple[Any, ...], kwargs: Any) -> list[tuple[Any, Tensor]]:
    named = (*enumerate(args), *kwargs.items())
    return [found for key, value in named for found in _inputs(value, (key,), set())]


def _inputs(value: Any, place: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[Any, Tensor]]:
    """The tensors among a model's arguments, each with its path."""
    if isinstance(value, nn.utils.rnn.PackedSequence) or getattr(value, "is_nested", None) is True:
        kind = "nested tensor" if isinstance(value, Tensor) else "PackedSequence"
        raise ValueError(
            f"one-pass clipping cannot follow a {kind}; pass padded sequences. {RUN_SERVES_IT}"
        )
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _inputs(item, (*place, key), seen)
    elif fields := _torch_compat.fields_of(value, seen):
        yield from _inputs(fields, place, seen)
