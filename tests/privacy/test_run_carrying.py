"""A loss may not carry values from one unit to another, and its other state stays whole."""

import collections
import contextlib
import copy
import functools
import itertools
import types

import numpy as np
import pytest
import torch
from run_support import (
    as_a_whole,
    classify,
    definition,
    mlp,
    one_step,
    pad_right,
    sentences,
    start,
    table,
    token_losses,
)
from torch import nn
from torch.testing import assert_close

from optional import require

pytestmark = pytest.mark.filterwarnings("ignore:units are worked one at a time")


def test_a_loss_that_carries_a_baseline_is_refused():
    baseline = [0.0]

    def loss(model, batch):
        losses = classify(model, batch)
        baseline[0] = 0.9 * baseline[0] + 0.1 * losses.mean().item()
        return (losses - baseline[0]).square()

    with pytest.raises(ValueError, match=r"test_run_carrying\.py:\d+.* carries values"):
        list(start(loss=loss, batch_size=40)[0])


def maximum_in(place, model):
    """Gives the largest number that it has been given."""

    class Holder(nn.Module):
        largest = 1

    def update(own):
        nonlocal largest
        if place == "closure":
            largest = max(largest, own)
            return largest
        if place == "list":
            seen.append(own)
            return max(seen)
        if place == "array":
            return np.maximum(array, own, out=array).item()
        if place == "dict":
            model.stats["largest"] = max(model.stats["largest"], own)
            return model.stats["largest"]
        if place == "buffer":
            return holder.peak.clamp_(min=own).item()
        owner = {"attribute": model, "new attribute": holder, "class": Holder}[place]
        owner.largest = max(owner.largest, own)
        return owner.largest

    largest, seen, holder, model.largest, model.stats = 1, [], Holder(), 1, {"largest": 1}
    holder.register_buffer("peak", torch.ones(()))
    array = np.ones(1)
    return update


@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize(
    "place", ["attribute", "closure", "list", "array", "dict", "buffer", "new attribute", "class"]
)
@pytest.mark.parametrize("row", [0, 9])
def test_a_running_maximum_is_refused(place, first_step, row):
    def loss(model, batch):
        own = int(10 * batch[0].abs().max()) if run.steps >= first_step else 1
        return classify(model, batch) / update(own)

    model, data = mlp(), table(10)
    update, data.tensors[0][row, 0] = maximum_in(place, model), 9
    run, _, _ = start(model, data=data, loss=loss)
    with pytest.raises(ValueError, match="carries values"):
        list(run)
    assert run.steps == first_step


def test_a_running_maximum_is_refused_where_no_variable_shows_it():
    seen, data = collections.deque(), table(10)

    def loss(model, batch):
        seen.append(batch[0].abs().max().item())
        return classify(model, batch) / max(seen)

    data.tensors[0][3, 0] = 9
    with pytest.raises(ValueError, match="carries values"):
        list(start(data=data, loss=loss, options={"part_size": 1})[0])


def test_a_constant_that_is_made_behind_a_flag():
    def loss(model, batch):
        if not state.is_made:
            state.weights, state.is_made = torch.arange(3.0).double() + 1, True
        return (classify(model, batch) * state.weights[batch[1]]).mean()

    model, data, state = mlp(), table(), types.SimpleNamespace(is_made=False, weights=None)
    assert_close(one_step(model, data, loss, 1).total, definition(model, data, loss, 1))


def test_a_flag_that_a_signal_sets_during_a_repeat_stays():
    def loss(model, batch):
        state.calls += 1
        state.stop |= next(ticks) == 12  # ten units, the first again, and then the last
        return as_a_whole(model, batch)

    state, ticks = types.SimpleNamespace(calls=0, stop=False), itertools.count(1)
    list(start(data=table(10), loss=loss, options={"part_size": 1}, steps=1)[0])
    assert (state.stop, next(ticks)) == (True, 13)


def test_a_tensor_whose_memory_was_freed_is_not_read():
    freed, model, data = torch.ones(8), mlp(), table()
    freed.untyped_storage().resize_(0)
    found = one_step(model, data, lambda m, b: as_a_whole(m, b) * freed.ndim, 1)
    assert_close(found.total, definition(model, data, classify, 1))


def test_a_set_up_without_numbers_runs_once():
    def loss(model, batch):
        state.calls += 1
        if not state.is_made:
            state.teacher, state.is_made = mlp(), True
            made.add(state.teacher)
        return as_a_whole(model, batch)

    state, made = types.SimpleNamespace(is_made=False, teacher=None, calls=0), set()
    list(start(mlp(nn.Dropout()), loss=loss)[0])
    assert made == {state.teacher}


@pytest.mark.parametrize("holder", [torch.stack, tuple])
def test_a_table_that_is_kept_for_the_latest_length(holder):
    def loss(model, x):
        if x.shape[1] != state.length:
            state.length, state.table = x.shape[1], holder([torch.arange(x.shape[1]).double()])
        return (model(x).sum(2) * state.table[0]).mean()

    state = types.SimpleNamespace(length=0, table=None)
    data = [torch.randn(length, 6).double() for length in (2, 3, 4)]
    run, _, _ = start(data=data, loss=loss, options={"part_size": 1}, batch_size=3)
    for _ in run:
        assert len(state.table[0]) == state.length


@pytest.mark.parametrize("part_size", [None, 1])
def test_a_set_up_that_makes_an_object_and_a_number(part_size):
    def loss(model, batch):
        if not state:
            state.update(criterion=nn.CrossEntropyLoss(), temperature=2.0)
        return state["criterion"](model(batch[0]) / state["temperature"], batch[1])

    model, data, state = mlp(), table(), {}
    found = one_step(model, data, loss, 1, part_size=part_size)
    assert_close(found.total, definition(model, data, loss, 1))


@pytest.mark.parametrize("holder", [tuple, list, lambda pair: dict(enumerate(pair))])
def test_a_running_range_that_the_first_unit_sets_is_refused(holder):
    def loss(model, batch):
        nonlocal limits
        limits = holder([0, max(limits[1], batch[0].abs().max().item())])
        return classify(model, batch) / limits[1]

    limits, data = holder([0, 1]), table(10)
    data.tensors[0][0, 0] = 9
    with pytest.raises(ValueError, match="carries values"):
        list(start(data=data, loss=loss)[0])


def test_a_constant_that_replaces_a_placeholder_behind_a_flag():
    def loss(model, batch):
        if not state.is_made:
            state.scale, state.is_made = 0.5, True
        return as_a_whole(model, batch) * state.scale

    model, data, state = mlp(), table(), types.SimpleNamespace(is_made=False, scale=1.0)
    found = one_step(model, data, loss, 100)
    assert state.scale == 0.5
    assert_close(found.total, definition(model, data, loss, 100))


class Stretched(nn.Module):
    """Its positions are scaled to the longest row so far, as by dynamic rotary scaling."""

    def __init__(self, is_buffer):
        super().__init__()
        self.longest, self.step = 1, torch.ones(())
        if is_buffer:
            del self.step
            self.register_buffer("step", torch.ones(()), persistent=False)

    def forward(self, x):
        if x.shape[1] > self.longest:
            self.longest, self.step = x.shape[1], torch.tensor(1 / x.shape[1])
        return x + self.step * torch.arange(x.shape[1])[:, None]


@pytest.mark.parametrize("is_buffer", [True, False])
def test_a_table_that_follows_the_longest_row(is_buffer):
    model = nn.Sequential(nn.Embedding(20, 4), Stretched(is_buffer), nn.Linear(4, 20)).double()
    with contextlib.nullcontext() if is_buffer else pytest.raises(ValueError, match="carries"):
        found = one_step(model, data := sentences(), token_losses, 1, pad_right)
        assert_close(found.total, definition(model, data, token_losses, 1, pad_right))


def test_a_teacher_with_dynamic_rotary_scaling():
    transformers = require("transformers")
    rotary = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=2,
        rope_parameters=rotary,
        initializer_range=0.5,
    )

    def loss(model, ids, choose=lambda teacher: teacher):
        return ((model(ids) - choose(teacher)(ids).logits).square().sum(2) * (ids > 0)).sum(1)

    teacher = transformers.LlamaForCausalLM(config).double().requires_grad_(False)
    model, data = nn.Embedding(20, 20).double(), sentences(4)
    expected = definition(model, data, functools.partial(loss, choose=copy.deepcopy), 1, pad_right)
    assert_close(one_step(model, data, loss, 1, pad_right).total, expected)


@pytest.mark.parametrize("part_size", [None, 1])
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_critic_with_spectral_normalization_advances_once(norm, part_size):
    def loss(model, batch, choose=lambda critic: critic):
        return choose(critic)(model(batch[0])).square().sum(1)

    model, data, critic = mlp(), table(), norm(nn.Linear(3, 5)).double().requires_grad_(False)
    for param in critic.parameters():
        param.normal_()  # as after its own step, so that its vectors have far to go
    twin = copy.deepcopy(critic)
    expected = definition(model, data, functools.partial(loss, choose=copy.deepcopy), 1)
    assert_close(one_step(model, data, loss, 1, part_size=part_size).total, expected)
    twin(torch.ones(3).double())
    assert_close(critic.state_dict(), twin.state_dict())


@pytest.mark.parametrize("part_size", [None, 1])
def test_a_lazy_layer_outside_the_model(part_size):
    def loss(model, batch):
        return head(model(batch[0])).square().sum(1)

    model, data, head = mlp(), table(), nn.LazyLinear(2, dtype=torch.float64)
    found = one_step(model, data, loss, 1, part_size=part_size)
    assert len(head.weight.unique()) == 6
    assert_close(found.total, definition(model, data, loss, 1))


def test_a_constant_that_is_drawn_at_the_first_call_is_random():
    weights = functools.cache(lambda: torch.randn(4, dtype=torch.float64))
    one_step(mlp(), table(), lambda m, b: classify(m, b) * weights()[b[1]], 1)
    assert len(weights().unique()) == 4


def test_a_cache_of_each_label_s_first_record_is_refused():
    def loss(model, batch):
        firsts = [cache.setdefault(int(y), x) for x, y in zip(*batch, strict=True)]
        return classify(model, (batch[0] + torch.stack(firsts), batch[1]))

    cache = {}
    with pytest.raises(ValueError, match="carries values"):
        one_step(mlp(), table(9), loss, 1)


@pytest.mark.parametrize("part_size", [None, 1])
@pytest.mark.parametrize("rows", [5, 20])  # within a step, and just between two
def test_a_warm_up_that_the_loss_counts_is_refused(rows, part_size):
    def loss(model, batch):
        weight = 1 if state.rows >= state.end else -1
        state.rows += len(batch[0])
        return classify(model, batch) * weight

    state = types.SimpleNamespace(rows=0, end=1000)
    run, _, _ = start(data=table(10), loss=loss, options={"part_size": part_size})
    next(iter(run))
    state.end = state.rows + rows
    with pytest.raises(ValueError, match="carries values"):
        list(run)


@pytest.mark.parametrize("part_size", [None, 1])
def test_the_repeats_leave_a_meter_as_it_is(part_size):
    def loss(model, batch):
        state.rows += len(batch[0])
        return classify(model, batch)

    state = types.SimpleNamespace(rows=0)
    run, _, _ = start(data=table(10), loss=loss, options={"part_size": part_size}, steps=3)
    assert np.diff([state.rows for _ in run]).tolist() == [10, 10]


def test_a_note_on_a_layer_that_the_loss_names_twice():
    def loss(model, batch):
        teacher[0].rows = len(batch[0])
        return as_a_whole(model, batch) * first.in_features

    model, data, teacher = mlp(), table(), mlp()
    first = teacher[0]
    assert_close(one_step(model, data, loss, 1).total, definition(model, data, loss, 1))


def test_a_registry_that_makes_its_values_stays_whole():
    class Registry(collections.OrderedDict):  # as Hugging Face's of activations
        def __getitem__(self, key):
            return super().__getitem__(key)()

    def loss(model, batch):
        return registry["tanh"](classify(model, batch)).mean()

    model, data, registry = mlp(), table(), Registry(tanh=nn.Tanh)
    assert_close(one_step(model, data, loss, 1).total, definition(model, data, loss, 1))


def test_a_longest_length_that_the_loss_keeps_is_refused():
    def loss(model, ids):
        state.longest = max(state.longest, ids.shape[1])
        return token_losses(model, ids) / state.longest

    state = types.SimpleNamespace(longest=1)
    with pytest.raises(ValueError, match="carries values"):
        one_step(nn.Embedding(20, 20).double(), sentences(), loss, 1, pad_right)
