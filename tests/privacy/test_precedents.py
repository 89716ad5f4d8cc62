"""A call that looks like an earlier one gets its answer only if it is like it."""

import pytest
import torch
from one_pass_support import Net
from run_support import classify, definition, one_step, table
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from conftest import needs_gpu
from lsops.privacy._clipping.one_pass.axes import Axis, Lost
from lsops.privacy._clipping.one_pass.reads import Reading
from lsops.privacy._clipping.one_pass.recorder import Recorder

PLACES = torch.arange(6)
REVERSED = PLACES.flip(0)
PAIRS = {  # on a square, whose shape does not tell the axes apart
    "another axis": (lambda h: h.cumsum(1), lambda h: h.cumsum(0)),
    "a keyword": (lambda h: h.cumsum(dim=1), lambda h: h.cumsum(dim=0)),
    "another tag": (lambda h: h.cumsum(1), lambda h: h.T.cumsum(1)),
    "another operand": (lambda h: torch.cat([h, h]), lambda h: torch.cat([h, h.T])),
    "another index": (lambda h: h[PLACES], lambda h: h[REVERSED]),
    "another list": (lambda h: h.index_select(0, PLACES), lambda h: h.index_select(0, REVERSED)),
    "another slice": (lambda h: h[0:6], lambda h: h[0:1]),
    "True for 1": (lambda h: h.std(1), lambda h: h.std(True)),
    "a write between": (lambda h: h * 2, lambda h: (h[0].add_(h[1]), h * 2)[1]),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_second_call_that_mixes_the_examples_is_seen(name):
    recorder, rows = Recorder(nn.Identity()), torch.randn(6, 6)
    reading = Reading({}, *recorder.begin(6), (), None)
    recorder.enter(reading, rows, Axis(0))
    sound, mixing = PAIRS[name]
    with reading:
        results = sound(rows), sound(rows), sound(rows), mixing(rows)
    tags = [reading.tags.get(each) for each in results]
    assert tags[:3] == [Axis(0)] * 3
    assert type(tags[3]) is Lost


def test_each_slice_that_ends_at_the_batch_s_longest_row_is_judged():
    def loss(model, batch):
        x, first, second = batch
        parts = [x[:, : each.max()] for each in (first, first, second)]
        return sum(model(part[..., None]).mean((1, 2)).square() for part in parts)

    lengths = torch.full((2, 12), 4)
    lengths[1, 5] = 2
    model, data = nn.Linear(1, 3).double(), TensorDataset(table()[:][0], *lengths)
    found = one_step(model, data, loss, 0.1)
    assert (found.total - definition(model, data, loss, 0.1)).norm() < 1e-9


@pytest.mark.parametrize("frozen", ["1.weight", "1.bias", "0.weight"])
def test_layers_of_one_shape_that_differ_in_what_trains(frozen):
    model, data = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3))).double(), table()
    model.get_parameter(frozen).requires_grad_(False)
    found = one_step(model, data, classify, 0.1)
    assert (found.total - definition(model, data, classify, 0.1)).norm() < 1e-9
    assert not found.warnings


@needs_gpu
@pytest.mark.parametrize("between", ["nothing", "a write", "a write to its data", "no autocast"])
def test_layers_share_the_cast_of_an_input_only_while_it_is_the_same(between):
    def forward(m, x):
        with torch.autocast("cuda", torch.bfloat16):
            h = m.a(x).float()
            first = m.b(h.clone()) + m.c(shared := h.clone())
            if between.startswith("a write"):
                (shared if between == "a write" else shared.data).mul_(-3)
            with torch.autocast("cuda", torch.bfloat16, enabled=between != "no autocast"):
                return (first + m.d(shared)).float()

    def loss(model, batch):
        return functional.cross_entropy(
            model(batch[0].float().cuda()), batch[1].cuda(), reduction="none"
        )

    model, data = Net(forward, **{name: nn.Linear(6, 6) for name in "abcd"}).cuda(), table()
    expected, found = definition(model, data, loss, 0.1), one_step(model, data, loss, 0.1)
    assert (found.total - expected).norm() < 0.02 * expected.norm()
