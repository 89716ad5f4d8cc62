"""Private training in which lsops takes the steps."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import math
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.types import FileLike
from torch.utils.hooks import RemovableHandle

from ... import _checks
from ..._noise import NoiseStream
from .. import _checkpoints, _optimizer_state, _release
from .._accounting import budget
from .._accounting.account import Account
from .._clipping.bounds import Bounds, is_per_layer
from .._clipping.one_pass.recorder import Recorder
from .._clipping.parts import Collate
from .._clipping.passes import Pace, Passes
from .._clipping.summation import Summation
from .._distributed.fsdp.pace import ShardedPace
from .._distributed.fsdp.ranks import ranks_of
from .._distributed.fsdp.sums import ShardedSum
from .._distributed.ranks import structure
from .._earlier_steps import Data, EarlierSteps
from .._noise_source import NoiseSource, check_noise
from .._plan import Plan
from .._randomness import new_seed
from .._report import PrivacyReport, make_report, smoothing_in
from .._sampling import draws
from .._sampling.blocks import Blocks
from . import checks, raw_steps, saving
from .budget import Budget
from .loading import Fetcher, Loader
from .monitor import MORE_NOISE, Monitor, Statistics

_PIECE_ROWS = 64  # of one unit, unless part_size says otherwise
_USUAL_ROWS = 8  # the most of each unit for which the default part has room
_PATIENCE = 32  # units without a gradient, after which the loss is taken to have none
_BLOCKS_PER_STEP = 1 << 34  # of the stream of noise
_ASSUMPTIONS = (
    "each record was prepared without regard to other units' records",
    "only the parameters, the optimizer's state and the run's statistics are released: no raw "
    "loss, batch or timing",
    "the number of units, the initial weights and all hyperparameters are public, and tuning on "
    "the private data is counted apart",
    "the number of steps was fixed beforehand; a run that its results stop has its plan's epsilon",
    "nobody else can read the memory or the traffic of the training processes",
)


class Host(NamedTuple):
    """What a run shares with a trainer, which saves the weights and the optimizer itself.

    Attributes:
        account: Where the run counts. The plan's epsilon covers what it holds already.
        resumed: The ``progress_of`` a run to go on with.
        see_losses: Gets this rank's losses in each monitored step. They have no noise.
        column: The one that names the owners. Steps are added up only for the same.
    """

    account: Account | None = None
    resumed: Mapping[str, Any] | None = None
    see_losses: Callable[[list[Tensor]], None] | None = None
    column: str | None = None


class PrivateRun:
    """Trains a model by a ``Plan``. Iterating takes the steps, and yields their count after each.

    A step releases the sum, over the drawn units, of the clipped gradient that each gives when it
    is collated and run alone, plus noise. So the plan's epsilon holds for any loss and collator.

    Args:
        optimizer: Any of torch's or ours. It gets the noisy sum over ``plan.batch_size``.
        dataset: Has a length, and gives a record for each index.
        loss: ``loss(model, batch)`` gives one loss for each row. One for the whole batch is slower.
        collate_fn: Makes a batch of a list of records; by default, torch's.
        part_size: The most rows in one pass; by default, a whole batch.
        units: Each record's owner. By default each record is a unit.
        views: How often each record is fetched. A unit's gradient is the mean over its rows.
        noise: A seeded stream makes a run repeatable, and so gives up the privacy.
        secure_mode: Refuse a seed, and make each normal draw from four.
        num_workers, worker_init_fn, multiprocessing_context: As for a ``DataLoader``.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dataset: Sized,
        loss: Callable[[Any, Any], Tensor],
        plan: Plan,
        *,
        collate_fn: Collate | None = None,
        part_size: int | None = None,
        units: Any = None,
        views: int = 1,
        noise: NoiseStream | None = None,
        secure_mode: bool = False,
        num_workers: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        _host: Host = Host(),  # noqa: B008
    ) -> None:
        self._host = _host
        checks.check(model, optimizer, dataset, loss, plan, collate_fn)
        check_noise(noise, secure_mode)
        part_size = None if part_size is None else _checks.count("part_size", part_size)
        workers = {
            "num_workers": _checks.count("num_workers", num_workers, minimum=0),
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
        }
        self._model, self._plan, self._noise = model, plan, noise or NoiseStream()
        self._units = draws.Units(
            len(dataset), units, plan.max_records, _checks.count("views", views)
        )
        self._schedule = plan.schedule(len(self._units))
        self._ranks = ranks = ranks_of(model)
        bounds = plan.max_grad_norm or Bounds.automatic(plan.mechanism)
        self._total = total = ranks.Sum(optimizer, bounds, plan.mechanism, plan.strategy)
        device = total.device_of(total.trainable())
        stream = self._noise._child(f"noise of rank {ranks.rank}", device)
        self._source = NoiseSource(stream, plan.mechanism, secure_mode, device)
        self._batches = self._noise._child(f"batches of rank {ranks.rank}")
        self._shuffled: tuple[str, draws.Indices] | None = None
        steps, rate, period = self._schedule
        shard = range(ranks.rank, len(self._units), ranks.size)
        length = period if plan.sampling == "poisson" else 1
        self._blocks = Blocks(length, rate, steps, shard, self._batches)
        self._monitor = None
        if plan.monitor:
            own = self._noise._child("monitor")
            source = NoiseSource(own, plan.mechanism, secure_mode, own.device)
            self._monitor = Monitor(plan, total, ranks, source)
        self._budget = self._open_budget(dataset, views)
        self._has_begun = self._has_ended = False
        self._resume_monitor(Monitor.checked((_host.resumed or {}).get("monitor")))

        root = checks.unwrapped(model)
        is_sharded = isinstance(total, ShardedSum)
        pace = ShardedPace(root, total) if is_sharded else Pace(Recorder(root))  # type: ignore[arg-type]
        patience = min(_PATIENCE, len(self._units), -(-len(self) * plan.batch_size // 2))
        this = weakref.proxy(self)  # so that a run that is dropped frees its model at once
        self._summation = Summation(
            Passes(model, loss, pace, functools.partial(PrivateRun._seed_of, this)),
            total,
            part_size or self._usual_rows(),
            patience,
        )
        fetcher = Fetcher(dataset, collate_fn, noise)
        draw = functools.partial(PrivateRun._draw, this)
        self._loader = Loader(fetcher, draw, len(self), part_size or _PIECE_ROWS, workers)
        self._watch: RemovableHandle | None = None
        self._earlier.take(_optimizer_state.spent_by(optimizer))
        saving.carry(optimizer, self._budget, self._source)

    def _open_budget(self, dataset: Any, views: int) -> Budget:
        plan, owners = self._plan, self._units.owners
        dealt, resumed = f"{len(self._units)} of {structure(dataset)}", self._host.resumed
        whose = self._host.column or owners is not None
        opened = Budget(plan, self._schedule, dealt, whose, self._host.account)
        opened.note_elements(sum(param.numel() for param in self._total.everything()))
        opened.account.seeded = self._noise._is_seeded or opened.account.seeded
        shared = {"plan": plan, "views": views, "checkpoint": resumed}
        shared["units"] = None if owners is None else hashlib.sha256(owners.tobytes()).digest()
        opened.name = opened.order = self._ranks.agree(dataset, shared, opened.name)
        if self._noise._is_seeded:
            opened.order = self._ranks.gather(new_seed(self._noise, "order").hex())[0]
        if resumed:
            opened.check(resumed["account"])
            opened.merge(resumed["account"])
        root, optimizer = checks.unwrapped(self._model), self._total.optimizer
        self._earlier = EarlierSteps(root, optimizer, Data.of(dataset), opened.account)
        if self._host.account:  # so that the plan's epsilon covers them
            self._earlier.before_step()
            self._ranks.share_earlier_steps(opened.account)
        _release.check_update(self._total, opened.noise_multiplier())
        budget.warn_of_large_delta(plan.delta, plan.size or len(self._units))
        return opened

    def _usual_rows(self) -> int:
        """Room for nearly every batch."""
        units = self._plan.batch_size / self._ranks.size
        rows = (units + 4 * math.sqrt(units)) * min(self._units.mean_rows, _USUAL_ROWS)
        return math.ceil(rows)

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def steps(self) -> int:
        """How many have been taken, those before a resume included."""
        return self._budget.steps

    @property
    def noise_multiplier(self) -> float:
        """That of the coming steps."""
        return self._budget.noise_multiplier()

    @property
    def correlation(self) -> int:
        """The steps in a block of correlated noise, or 1."""
        return self._blocks.length

    @property
    def max_grad_norm(self) -> float | list[float] | None:
        """The bound of the next step, which moves under adaptive clipping."""
        return None if self._total.bounds.is_automatic else copy.copy(self._total.bounds.value)

    def statistics(self) -> Statistics | None:
        """Private estimates for the latest steps, or None before the first. They cost no more."""
        if self._monitor is None:
            raise ValueError("this run releases no statistics; give its Plan monitor=True")
        return self._monitor.statistics()

    @property
    def part_size(self) -> int:
        """The most rows in one pass. It falls when memory runs out."""
        return max(self._summation.part_size, 1)

    def __len__(self) -> int:
        """The plan's steps."""
        return self._schedule.steps

    def __iter__(self) -> Iterator[int]:
        if self._has_ended:
            warnings.warn(
                f"this run has taken its {len(self)} steps, and takes no more; one loop over it "
                "covers all epochs. To train on, save it, and load that into a run with a longer "
                "plan",
                stacklevel=2,
            )
        with contextlib.closing(self._loader):
            while self.steps < len(self):
                self._step()
                self._has_ended = self.steps >= len(self)
                yield self.steps

    def _step(self) -> None:
        """Draw, split, clip, count, release. An error before the count leaves all as it was."""
        total, budget, blocks, step = self._total, self._budget, self._blocks, self.steps
        self._take_earlier_steps()
        if not self._has_begun:  # each rank may see only its own shards
            self._ranks.share_earlier_steps(budget.account)
            self._has_begun = True
        if budget.leave_used_order() or not blocks.continues(step, self._layout()):
            self._draw_afresh()
        if budget.is_idle():
            budget.count()
            return blocks.advance()
        multiplier, (factor, has_lag) = budget.noise_multiplier(), blocks.noise(step)
        factor *= MORE_NOISE if self._monitor else 1
        _release.check_update(total, multiplier * factor)
        self._ranks.warn_if_apart()
        with self._ranks.unsynchronized(self._model):
            self._summation.fill(self._loader.at(step))
        if not blocks.continues(self.steps, self._layout()):
            raise ValueError("the loss has changed which parameters train; do that between steps")
        if self._monitor and self._host.see_losses:
            self._host.see_losses(self._monitor.tally.losses)
        sums = self._monitor.sums(self._loader.units) if self._monitor else None

        budget.note_elements(total.elements)
        position = budget.count() * _BLOCKS_PER_STEP
        blocks.advance()
        self._source.seek(position, total.device, has_lag * _BLOCKS_PER_STEP)
        scale = self._ranks.release(
            total, self._source, multiplier * factor * total.release(), None
        )
        if self._watch is not None:
            self._watch.remove()
        _release.update(total, self._source, scale, 1 / self._plan.batch_size)
        self._note_trained()
        if self._monitor and sums is not None:
            self._monitor.release(sums, multiplier, position)

    def _take_earlier_steps(self) -> None:
        if self._earlier.before_step():
            saving.carry(self._total.optimizer, self._budget, self._source)

    def _note_trained(self) -> None:
        if self._watch is not None:
            self._watch.remove()
        self._watch = raw_steps.watch(self._total.optimizer, self._budget.account)
        self._earlier.after_step(self._total.trainable())

    def _layout(self) -> Hashable:
        """What decides which element gets which draw, if that has to stay the same."""
        params = self._total.trainable() if self._blocks.length > 1 else ()
        return tuple((id(param), param.dtype, param.device, param.shape) for param in params)

    def _draw_afresh(self) -> None:
        self._loader.forget()
        self._blocks.restart(self.steps, self._layout())
        self._budget.interrupt_block()

    def _draw(self, step: int) -> draws.Draw:
        """This rank's share of a step's units."""
        period, rank, ranks = self._schedule.period, self._ranks.rank, self._ranks.size
        if self._plan.sampling == "poisson":
            return self._units.draw(self._blocks.chosen(step), self._batches)
        name, size = f"{self._budget.order} {step // period}", self._plan.batch_size
        if self._shuffled is None or self._shuffled[0] != name:
            self._shuffled = name, draws.shuffled(name, len(self._units))
        draws.seek(self._batches, step)
        batch = self._shuffled[1][step % period * size :][:size]
        return self._units.draw(batch[rank::ranks], self._batches)

    def _seed_of(self, number: int) -> bytes:
        return new_seed(self._noise, (self.steps, number))

    def report(self, delta: float | None = None) -> PrivacyReport:
        """The guarantee so far, at the plan's delta unless another is given."""
        plan, account = self._plan, self._budget.account
        delta = plan.delta if delta is None else delta
        spent = budget.claim(account.accountant, delta, account.elements, {})
        cap = f", of which a step uses at most {plan.max_records}" if plan.max_records else ""
        clipping = "flat" if plan.max_grad_norm else "automatic"
        clipping = "per_layer" if is_per_layer(plan.max_grad_norm) else clipping
        found = make_report(spent, delta, account.accountant, account.doubts)
        return dataclasses.replace(
            found,
            steps=self.steps,
            unit=found.unit + cap * bool(account.owners),
            sampling=plan.sampling,
            sample_rate=self._schedule.rate,
            expected_batch_size=plan.batch_size,
            noise_multiplier=found.noise_multiplier if self.steps else self.noise_multiplier,
            assumptions=_ASSUMPTIONS,
            max_grad_norm=plan.max_grad_norm or 1.0,  # type: ignore[arg-type]
            clipping="adaptive" if plan.clipping == "adaptive" else clipping,
            correlation=self.correlation,
            monitor=plan.monitor,
            strategy=plan.strategy,
            processes=self._ranks.size,
            secure_mode=self._source.secure_mode,
            seeded=account.seeded,
            target_epsilon=plan.epsilon,
            target_delta=plan.epsilon and plan.delta,
            max_records=plan.max_records,
            smoothing=smoothing_in(self._total.optimizer),
        )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the weights, the optimizer's state and the budget. Under FSDP all call it."""
        return saving.copied(self._gathered(is_kept=True))

    def _gathered(self, is_kept: bool) -> dict[str, Any]:
        model, optimizer = checks.unwrapped(self._model), self._total.optimizer
        self._take_earlier_steps()
        state = saving.gather(model, optimizer, self._budget, is_kept)
        if self._monitor:
            state["lsops"]["monitor"] = self._monitor.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume, on every rank, or change nothing. Steps that were taken here stay counted."""
        with self._ranks.together():
            checkpoint, account = _checkpoints.opened(state, "the state")
        self._resume(checkpoint, account)

    def save(self, path: FileLike, extra: Any = None) -> None:
        """Write ``state_dict``, and ``extra`` for ``load`` to return, such as a scheduler's state.

        After any failure or crash, ``path`` holds the earlier file or the new one, whole. Under
        DDP one rank is enough, and under FSDP all ranks call it.
        """
        is_joint = isinstance(self._total, ShardedSum)
        is_writer = not is_joint or self._ranks.rank == 0
        state = self._gathered(is_writer)
        with self._ranks.together() if is_joint else contextlib.nullcontext():
            if is_writer:
                _checkpoints.write({**state, "extra": extra}, path, {})

    def load(self, path: FileLike) -> Any:
        """``load_state_dict`` from a file of a run, an engine or Opacus. Returns its ``extra``."""
        checkpoint, account = saving.read(path, checks.unwrapped(self._model), self._ranks)
        self._resume(checkpoint, account)
        return checkpoint.get("extra")

    def _resume(self, checkpoint: Mapping[str, Any], account: Mapping[str, Any]) -> None:
        with contextlib.ExitStack() as undo:
            with self._ranks.together():
                self._budget.check(account)
                watched = Monitor.checked(checkpoint.get("lsops", {}).get("monitor"))
                model, optimizer = checks.unwrapped(self._model), self._total.optimizer
                undo.enter_context(saving.loaded(checkpoint, model, optimizer))
            if any(other != account for other in self._ranks.gather(account)):
                raise ValueError("the ranks were given different checkpoints; give all the same")
            self._budget.merge(account)
        self._draw_afresh()
        self._resume_monitor(watched)
        if self.steps:
            self._take_earlier_steps()
            self._note_trained()

    def _resume_monitor(self, watched: Mapping[str, Any] | None) -> None:
        if self._monitor and watched:
            self._monitor.load_state_dict(watched)

    def __reduce__(self) -> Any:
        raise TypeError("a PrivateRun holds the data set, so it is not pickled; use save()")


def progress_of(run: PrivateRun) -> dict[str, Any]:
    """A run's state without the weights and the optimizer's, in JSON's types."""
    watched = run._monitor and run._monitor.state_dict()
    return {"account": run._budget.state_dict(), "monitor": watched}
