"""Scripts under make_private that call a model's layers, or its other methods, by themselves."""

import contextlib
import copy
import io

import pytest
import torch
from test_engine_scripts import (
    Tokens,
    check_exact,
    check_refused,
    classify,
    mlp,
    padded,
    sentences,
    start,
    table,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from lsops.privacy import sequence_cross_entropy


def inner(model):
    return getattr(model, "_module", model)


def through(function):
    return lambda model, batch: F.cross_entropy(function(inner(model), batch[0]), batch[1])


SOUND = {
    "forward itself": lambda m, x: m.forward(x),
    "layer by layer": lambda m, x: m[2](m[0](x).relu_()),
    "a layer twice": lambda m, x: m[2](m[0](x) * m[0](x.flip(1))),
    "the model and a layer": lambda m, x: m(x) + m[0](x)[:, :3],
    "a skipped layer": lambda m, x: m[0](x)[:, :3],
    "checkpointed": lambda m, x: checkpoint(m.forward, x, use_reentrant=False),
    "a reentrant checkpoint": lambda m, x: checkpoint(m[1:], m[0](x), use_reentrant=True),
    "a detached layer": lambda m, x: m[2](m[0](x).detach()),
}


@pytest.mark.parametrize("mode", ["one_pass", "hooks"])
@pytest.mark.parametrize("name", SOUND)
def test_each_example_gets_its_own_gradient(name, mode):
    check_exact(through(SOUND[name]), grad_sample_mode=mode)


UNSOUND = {
    "centred": lambda m, x: m[2]((h := m[0](x)) - h.mean(0)),
    "centred without a gradient": lambda m, x: m[2]((h := m[0](x)) - h.detach().mean(0)),
    "rolled": lambda m, x: m[2](m[0](x) + m[0](x).roll(1, 0)),
    "a weight in the open": lambda m, x: m[2](F.linear(x, m[0].weight)),
    "a layer on no batch": lambda m, x: m[2](m[0](x) + m[0](torch.ones(len(x), 4).double())),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_what_mixes_examples_or_is_not_followed_is_refused(name):
    check_refused("cannot bound", through(UNSOUND[name]))


def pooled(pool):
    def loss(model, ids):
        model = inner(model)
        states = model.lstm(model.head(model.table(ids)))[0]
        return pool(states, ids).square().sum(1).mean()

    return loss


def test_right_padding_that_is_masked():
    def by_token(model, ids):
        model = inner(model)
        logits = model.lstm(model.head(model.table(ids)))[0]
        return sequence_cross_entropy(logits, ids, ignore_index=0)

    masked = pooled(lambda h, ids: (h * (ids > 0)[..., None]).sum(1))
    for loss in by_token, masked:
        check_exact(loss, Tokens, sentences, padded)


def partly_frozen():
    model = Tokens()
    model.table.requires_grad_(False), model.lstm.requires_grad_(False)
    return model


def frozen(pool, context=contextlib.nullcontext):
    def loss(model, ids):
        model = inner(model)
        with context():
            states = model.lstm(F.pad(model.table(ids), (0, 4)))[0]
        return model.head(pool(states, ids)[:, :5]).square().mean()

    return loss


def test_frozen_layers_on_padding_that_is_masked():
    loss = frozen(lambda h, ids: h.mul((ids > 0)[..., None]).sum(1))
    check_exact(loss, partly_frozen, sentences, padded)


@pytest.mark.parametrize(
    ("loss", "model", "side"),
    [
        (pooled(lambda h, ids: h[:, -1]), Tokens, "right"),
        (pooled(lambda h, ids: h.sum(1)), Tokens, "right"),
        (pooled(lambda h, ids: h[:, -1]), Tokens, "left"),
        (frozen(lambda h, ids: h[:, -1]), partly_frozen, "right"),
        (frozen(lambda h, ids: h[:, -1], torch.no_grad), partly_frozen, "right"),
    ],
)
def test_padding_that_changes_an_example_is_refused(loss, model, side):
    check_refused("cannot bound", loss, model, sentences, lambda rows: padded(rows, side))


@pytest.mark.parametrize("whole", [False, True])
def test_a_checkpoint_s_second_run_has_the_first_one_s_secret_dropout(whole):
    masks = []

    def dropout(h):
        masks.append(F.dropout(torch.ones_like(h)))
        return h * masks[-1]

    for _ in range(2):
        torch.manual_seed(0)
        _, model, optimizer, loader = start(nn.Sequential(mlp(dropout)), table())
        call = model if whole else inner(model)[0]
        for _ in range(2):  # the first step has experiments
            masks.clear()
            x, _ = next(iter(loader))
            checkpoint(
                lambda x, call=call: call(x).tanh(), x, use_reentrant=False
            ).mean().backward()
            optimizer.step()
        earlier, (first, second) = vars(dropout).get("mask"), masks
        assert torch.equal(first, second)
        dropout.mask = first
    assert not torch.equal(earlier, first)


def test_dropout_between_layers_within_a_checkpoint():
    masks = []

    def dropped(h):
        masks.append(F.dropout(torch.ones_like(h)))
        return h * masks[-1]

    model, data = mlp(), table()
    plain = copy.deepcopy(model)
    _, model, optimizer, loader = start(model, data, reduction="sum", max_grad_norm=1e6)
    layers, (x, _) = inner(model), next(iter(loader))
    out = checkpoint(lambda x: layers[2](dropped(layers[0](x))).tanh(), x, use_reentrant=False)
    out.sum().backward()
    optimizer.step()
    plain[2](plain[0](default_collate(data)[0]) * masks[0].detach()).tanh().sum().backward()
    assert all(torch.equal(masks[0], mask) for mask in masks[1:])
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.summed_grad, theirs.grad)


def test_a_loop_that_updates_by_hand_finds_no_raw_gradient():
    model = mlp()
    x, _ = next(iter(start(model, table())[-1]))
    with pytest.raises(ValueError, match="outside the model's call"):
        F.linear(x, model[0].weight).mean().backward()
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("in_place", [False, True])
def test_a_buffer_that_the_loop_fills_from_the_batch_is_refused(in_place):
    model = mlp()
    model.register_buffer("mean", torch.zeros(4).double())
    engine, private, optimizer, loader = start(model, table())
    batch = next(iter(loader))
    classify(private, batch).backward()
    model.mean = (model.mean.add_ if in_place else model.mean.add)(batch[0].mean(0))
    with pytest.raises(ValueError, match="'mean' stores values"):
        optimizer.step()
    assert engine.steps == 0


def test_copies_of_layers_are_plain_and_so_is_the_model_after_cleanup():
    model, file = mlp(), io.BytesIO()
    before = [set(vars(layer)) for layer in model.modules()]
    _, private, _, loader = start(model, table())
    torch.save(model[0], file)
    assert b"lsops" not in file.getvalue()
    twin = copy.deepcopy(model[0])
    twin(next(iter(loader))[0]).sum().backward()
    assert twin.weight.grad is not None
    private.cleanup()
    assert [set(vars(layer)) for layer in model.modules()] == before


def test_a_layer_may_become_a_private_model_of_its_own():
    model = nn.Sequential(mlp())
    _, first, _, _ = start(model, table())
    engine, second, optimizer, loader = start(model[0], table())
    first.cleanup()
    classify(second, next(iter(loader))).backward()
    optimizer.step()
    assert engine.steps == 1
