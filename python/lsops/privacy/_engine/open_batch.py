"""The backward passes that have been clipped since the last release, and whose rows they held.

What is sure to break the bound on one example is an error, before anything is released. What only
voids the count is a doubt, which stays with the account.
"""

import math
import warnings
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .._accounting.ledger import Ledger
from .forwards import Pass
from .samplers import TicketedSampler
from .tickets import Rows, Ticket

_ONE_BATCH = (
    "this step would join two batches, but Poisson sampling allows one batch in a step, since an "
    "example could be drawn for two; for a larger batch, raise the loader's batch size and work it "
    "in parts"
)
_TWICE = (
    "a part of this batch was skipped or used twice, so the batch was dropped; give each part one "
    "backward() and, under BatchMemoryManager, one step()"
)
_DIVIDED = (
    "the loss of each part was divided by the number of parts, or weighted by its share, which "
    "would shrink the gradients before they are clipped; call backward() on each part's own mean"
)
_NO_TICKET = (
    "a step was taken on other rows than a new batch from the loader that make_private returned; "
    "train on that loader's batches, each once"
)
_SKIPPED = (
    "a batch got no step after a test of its values or its size at {}, so one example can drop all "
    "the others; step on every batch, since clipping bounds an outlier and drops a NaN"
)
_NOT_WHOLE = (
    "a step did not clip one gradient for each example of its batch; train on whole batches of the "
    "loader that make_private returned"
)


class Spent(NamedTuple):
    """What a release was made of."""

    rate: float = 1.0
    batches: int = 1
    repeats: int = 1  # how often it can hold one example
    is_stand_in: bool = False  # its one row is no example, and must get no weight


class OpenBatch:
    """A batch may come in several calls of ``step``, which ``signal_skip_step`` announces.

    Rows with a ticket show for themselves whether their batch is complete. So a splitting sampler's
    signals, which come when a part is drawn, matter only for rows without one.
    """

    def __init__(self, sampler: TicketedSampler | None) -> None:
        self._sampler = sampler
        self._signals: deque[bool] = deque()
        self._announced: deque[bool] = deque()
        self.passes: list[Pass] = []
        self._latest = 1  # how many of them the last step brought

    def signal(self, do_skip: bool) -> None:
        is_sampler_s = self._sampler is not None and self._sampler.book.is_splitting(not do_skip)
        (self._announced if is_sampler_s else self._signals).append(do_skip)

    def abandon(self) -> None:
        self._signals.clear()
        self.passes = []

    def _rows(self, each: Pass) -> Rows | None:
        book = self._sampler and self._sampler.book
        return each.rows if book and each.rows and each.rows.ticket.book == book.name else None

    def _places(self, passes: Sequence[Pass]) -> dict[Ticket, list[int]]:
        found: dict[Ticket, list[int]] = {}
        for rows in filter(None, map(self._rows, passes)):
            found.setdefault(rows.ticket, []).extend(rows.places)
        return found

    def is_left_for(self, passes: Sequence[Pass]) -> bool:
        """Whether the script has gone on to another batch within a split one, which is dropped."""
        held, new = self._places(self.passes), self._places(passes) if self.passes else {}
        if not new or all(len(places) >= t.rows or t in new for t, places in held.items()):
            return False
        self.passes = []
        warnings.warn(
            "the loader started a new pass or batch within a split batch, whose parts were dropped",
            stacklevel=2,
        )
        return True

    def add(self, passes: Sequence[Pass], rows: int, is_mean: bool) -> bool:
        """Note passes that bring the sum to so many rows, and say whether they end the batch."""
        if is_mean and len(passes) > 1 and _is_divided(passes):
            raise ValueError(_DIVIDED)
        self.passes += passes
        self._latest = max(len(passes), 1)
        if sum(each.size for each in self.passes) != rows:  # the script has changed grad_sample
            self.passes = [Pass(rows)]
        places, last = self._places(self.passes), self.passes and self._rows(self.passes[-1])
        if len(places) > 1 and any(ticket.is_poisson for ticket in places):
            raise ValueError(_ONE_BATCH)
        if any(len(set(own)) < len(own) for own in places.values()):
            raise ValueError(_TWICE)
        if not last:
            signals = self._signals or self._announced
            return not (signals and signals.popleft())
        self._announced.clear()
        is_skipped = bool(self._signals) and self._signals.popleft()
        if not last.is_split:
            return not is_skipped
        own = places[last.ticket]
        if len(own) < last.ticket.rows and last.ticket.rows - 1 in own:
            raise ValueError(_TWICE)
        return len(own) == last.ticket.rows

    def settle(self, ledger: Ledger | None) -> Spent:
        """Spend the tickets of the batch, and close it."""
        passes, self.passes = self.passes, []
        sampler, places = self._sampler, self._places(passes)
        if ledger is None or sampler is None:
            return Spent(batches=self._latest)
        sizes = [each.size for each in passes if each.size and not self._rows(each)]
        if sampler.book.blank() in places and not sizes:
            empty = sampler.book.find(0)
            if empty is None:
                return Spent(sampler.sample_rate, is_stand_in=True)
            places = {empty: [0]}
        if not (places or sizes):
            return Spent(sampler.sample_rate)  # noise alone
        is_foreign = any(each.is_foreign for each in passes)
        guessed = None if is_foreign else self._guess(sizes, list(places))
        if guessed is None:
            is_one = not places and len(sizes) == 1 and sizes[0] <= sampler.book.largest
            is_any = is_one and sampler.sample_rate == 1  # so it does not matter which it was
            if not is_any or (is_foreign and sampler.book.arrivals.waiting):
                ledger.doubt(_NO_TICKET)
        tickets = [*places, *(guessed or ())]
        for ticket in (ticket for ticket in tickets if ticket != sampler.book.blank()):
            sampler.note_step(ticket)
            if line := sampler.book.skipped_before(ticket):
                ledger.doubt(_SKIPPED.format(line))
            if not sampler.book.spend(ticket) and ticket.rate < 1:
                ledger.doubt(_NO_TICKET)
            if ticket.is_poisson and ticket in places and len(places[ticket]) < ticket.rows:
                ledger.doubt(_NOT_WHOLE)
        if not tickets:
            return Spent(sampler.sample_rate, 1 if sampler.is_poisson else self._latest)
        is_stand_in = not tickets[0].size and sum(each.size for each in passes) == 1
        return Spent(
            tickets[0].rate or sampler.sample_rate,
            len(tickets),
            len({t.epoch for t in tickets}),
            is_stand_in,
        )

    def _guess(self, sizes: list[int], known: list[Ticket]) -> list[Ticket] | None:
        """The tickets of rows that have lost their mark, as a text or a NumPy array does."""
        assert self._sampler is not None
        book, found = self._sampler.book, list(known)
        if sizes and not known and (whole := book.find(sum(sizes))):
            return [whole]
        for size in sizes:
            if self._sampler.is_poisson or not (ticket := book.find(size, found)):
                return None
            found.append(ticket)
        return found[len(known) :]


def _is_divided(passes: Sequence[Pass]) -> bool:
    """Whether the losses were scaled as ordinary gradient accumulation needs."""
    if all(each.lineage.divisor == len(passes) for each in passes):
        return True
    shares = [each.size / max(sum(other.size for other in passes), 1) for each in passes]
    return shares != [0.5, 0.5] and all(
        math.isclose(each.lineage.factor, share) for each, share in zip(passes, shares, strict=True)
    )
