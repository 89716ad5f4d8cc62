"""What one-pass clipping cannot bound is refused by name, before anything is released."""

import functools

import pytest
import torch
from one_pass_support import (
    SIZE,
    Net,
    assert_exact,
    assert_refused,
    clipped,
    example_gradients,
    private,
    score,
)
from opacus import GradSampleModule
from opacus.layers import DPLSTM
from private_support import clipped_sum
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lsops.privacy._clipping.one_pass import recording

N = SIZE
MIXES, OVER_BATCH = "mixes or reorders", "over the whole batch"


def between(function):
    return Net(lambda m, x: m.b(function(m.a(x))), a=nn.Linear(N, N), b=nn.Linear(N, N))


def one(forward, **parts):
    return Net(forward, a=nn.Linear(N, N), **parts)


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.roll(1, 0)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


def add_to_first_row(h):
    h = h.clone()
    h[0].add_(h[1])
    return h


def keep_statistics(m, x):
    m.seen.mul_(0.9).add_(x.mean((0, 1)))
    return m.a(x)


def with_buffer():
    model = one(keep_statistics)
    model.register_buffer("seen", torch.zeros(N))
    return model


def change_input(m, x):
    x = x.clone()
    out = m.a(x)
    x.mul_(2)
    return out


CASES = {
    "centring": (lambda: between(lambda h: h - h.mean(0)), f"'b.weight': sub .*{OVER_BATCH}"),
    "detached centring": (lambda: between(lambda h: h - h.mean(0).detach()), OVER_BATCH),
    "centred input": (lambda: one(lambda m, x: m.a(x / x.max())), f"'a.weight': max {MIXES}"),
    "centred output": (lambda: one(lambda m, x: (h := m.a(x)) - h.mean(0)), OVER_BATCH),
    "reordered": (lambda: between(lambda h: h.flip(0)), f"flip {MIXES}"),
    "sorted": (lambda: between(lambda h: h[h[:, 0, 0].argsort()] + h), MIXES),
    "shuffled": (lambda: between(lambda h: h[torch.tensor([1, 0, 2, 3, 4])]), MIXES),
    "mixup": (lambda: one(lambda m, x: m.a(x + x.roll(1, 0))), f"roll {MIXES}"),
    "softmax over examples": (lambda: between(lambda h: h.softmax(0)), f"softmax {MIXES}"),
    "running sum": (lambda: between(lambda h: h.cumsum(0)), f"cumsum {MIXES}"),
    "plus its transpose": (lambda: between(lambda h: h + h.transpose(0, 1)), f"add {MIXES}"),
    "examples as features": (lambda: between(lambda h: h.transpose(0, 2)), f"linear {MIXES}"),
    "similarities": (lambda: between(lambda h: h[:, 0] @ h[:, 0].T), f"matmul {MIXES}"),
    "wrong broadcast": (lambda: between(lambda h: h * h[:, 0, 0]), f"mul {MIXES}"),
    "first row": (lambda: between(lambda h: h - h[:1]), MIXES),
    "write to a row": (lambda: between(add_to_first_row), MIXES),
    "selected tokens": (
        lambda: between(lambda h: h - h[h[..., 0] > 0].sum(0)),
        OVER_BATCH,
    ),
    "attention over examples": (
        lambda: nn.TransformerEncoderLayer(N, 1, N, dropout=0.0),
        f"scaled_dot_product_attention {MIXES}",
    ),
    "recurrence over examples": (lambda: Net(lambda m, x: m.a(x)[0], a=DPLSTM(N, N)), MIXES),
    "batch norm": (lambda: between(lambda h: F.batch_norm(h, None, None, training=True)), MIXES),
    "unknown function": (lambda: between(lambda h: h.rot90()), "rot90 is a function that"),
    "through numpy": (
        lambda: one(lambda m, x: m.a(torch.from_numpy(x.numpy()))),
        "'a.weight': linear makes a value from parameters alone",
    ),
    "packed": (
        lambda: one(lambda m, x: m.a(pack_padded_sequence(x, [N] * N, True).data).view(N, -1)),
        f"view {MIXES}",
    ),
    "mixing backward": (lambda: between(Leak.apply), f"'a.weight': a backward function.*{MIXES}"),
    "a row for each place in the batch": (
        lambda: Net(lambda m, x: x + m.p, p=torch.ones(N, N, N)),
        "'p': add pairs the rows of a parameter",
    ),
    "time-first lstm": (
        lambda: Net(lambda m, x: m.a(x)[0], a=nn.LSTM(N, N)),
        f"{MIXES}.*batch_first",
    ),
    "bag": (
        lambda: Net(
            lambda m, x: m.a(x.argmax(1).flatten(), torch.arange(N)), a=nn.EmbeddingBag(N, N)
        ),
        "'a.weight': embedding_bag is given bags",
    ),
    "no rule, before other layers": (
        lambda: one(lambda m, x: m.a(torch.inner(x, m.p)), p=torch.ones(N, N)),
        "'p': inner has no rule",
    ),
    "a column as the bias": (
        lambda: Net(lambda m, x: F.linear(x.mT, m.w, m.b), w=torch.ones(N, N), b=torch.ones(N, 1)),
        "'w': linear has no rule",
    ),
    "frequencies": (
        lambda: Net(lambda m, x: m.a(x.argmax(1)), a=nn.Embedding(N, N, scale_grad_by_freq=True)),
        "scale_grad_by_freq",
    ),
    "custom function": (
        lambda: Net(lambda m, x: Scale.apply(x, m.p), p=torch.ones(N)),
        "'p': Scale uses it in a way.*custom autograd function",
    ),
    "stored statistics": (with_buffer, "buffer 'seen' stores values from the batch"),
    "changed input": (lambda: one(change_input), "'a.weight' was changed in place"),
}


@pytest.mark.parametrize("name", CASES)
def test_models(name):
    make, message = CASES[name]
    run = private(make(), optimizer=torch.optim.SGD)
    x = torch.randn(N, N, N)
    assert_refused(run, lambda: score(run.model(x)).mean().backward(), message)


def checkpointed(function, *inputs, **options):
    return checkpoint(function, *inputs, use_reentrant=False, **options)


def offloaded(function, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return function(*inputs)


@pytest.mark.parametrize("rows", [N, N + 1, 1])
@pytest.mark.parametrize("outer", [checkpointed, offloaded])
def test_a_checkpoint_within_other_hooks(outer, rows):
    """With N rows, an input has the weight's shape, and torch would take one for the other."""
    model = one(
        lambda m, x: outer(checkpointed, lambda h: m.b(h).tanh(), m.a(x)), b=nn.Linear(N, N)
    )
    run, x = private(model, optimizer=torch.optim.SGD), torch.randn(rows, N)
    output = run.model(x)  # an evaluation may do anything
    assert_refused(run, lambda: score(output).mean().backward(), "checkpoint within another")


def two_inputs():
    def forward(m, x, y):
        return m.b(m.a(x).tanh() * m.a(y).tanh()).tanh()

    return one(forward, b=nn.Linear(N, N))


def test_a_checkpoint_around_the_model_alone_is_followed():
    inputs = list(torch.randn(2, N, N, dtype=torch.float64))
    assert_exact(two_inputs().double(), inputs, lambda m, both: score(checkpointed(m, *both)))


def test_a_checkpoint_around_more_than_the_model_is_followed():
    def losses(m, both):
        return score(checkpointed(lambda x, y: m(2 * x, y).sin() * m(y, x), *both))

    assert_exact(two_inputs().double(), list(torch.randn(2, N, N, dtype=torch.float64)), losses)


def test_a_reentrant_checkpoint_is_followed():
    options, x = {}, torch.randn(N, N).double()
    model = one(lambda m, x: checkpoint(m.b, m.a(x), **options).tanh(), b=nn.Linear(N, N)).double()
    options["use_reentrant"] = False  # for the reference, which takes torch.autograd.grad
    expected = clipped_sum(example_gradients(model, [x]), 1.0)
    options["use_reentrant"] = True
    assert (clipped(private(model), [x]) - expected).norm() < 1e-9


def test_other_hooks_within_a_checkpoint_are_followed():
    model = one(
        lambda m, x: checkpointed(lambda h: m.b(offloaded(m.b, h).tanh()).sin(), m.a(x)),
        b=nn.Linear(N, N),
    )
    assert_exact(model.double(), [torch.randn(N, N).double()])


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


@pytest.mark.parametrize("options", [{"context_fn": SELECTIVE}, {"debug": True}])
def test_a_checkpoint_that_can_run_only_once(options):
    model = one(
        lambda m, x: checkpointed(lambda h: m.b(h).tanh(), m.a(x), **options), b=nn.Linear(N, N)
    )
    run = private(model, optimizer=torch.optim.SGD)
    assert_refused(run, lambda: run.model(torch.randn(N, N)), "without context_fn or debug")


def gradient_penalty(m, x):
    (grad,) = torch.autograd.grad(m(x.requires_grad_()).sum(), x, create_graph=True)
    return grad.square().sum()


def twice(m, x):
    first = m(x).sum()
    first.backward(retain_graph=True)
    return first + m(x).sum()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, x: m(x).sum() + m.a.weight.square().sum(), "'a.weight'.*outside.*weight_decay"),
        (lambda m, x: m.b(m.a(x)).sum(), "'a.weight'.*call the model itself"),
        (lambda m, x: m(x).sum() + m(x[:2]).sum(), "passes on . and . rows"),
        (gradient_penalty, "create_graph=True"),
        (twice, "different batches"),
    ],
)
def test_losses(loss, message):
    run = private(between(torch.tanh), optimizer=torch.optim.SGD)
    assert_refused(run, lambda: loss(run.model, torch.randn(N, N)).backward(), message)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, h, y: F.cross_entropy(h, y, torch.rand(N)), "class weights"),
        (lambda m, h, y: F.cross_entropy(h, y, ignore_index=0), "count of targets"),
        (lambda m, h, y: h.sum() / (y > 0).sum(), OVER_BATCH),
        (lambda m, h, y: h.mean().square(), OVER_BATCH),
        (lambda m, h, y: h.mean() + m.a.weight.norm(), "as a penalty does"),
        (lambda m, h, y: F.cross_entropy(h @ h.T, y), MIXES),
    ],
)
def test_losses_inside_the_model(loss, message):
    run = private(one(lambda m, x, y: loss(m, m.a(x), y)), optimizer=torch.optim.SGD)
    assert_refused(run, lambda: run.model(torch.randn(N, N), torch.arange(N)).backward(), message)


def test_a_count_that_only_a_device_knows_becomes_a_doubt(monkeypatch):
    model = one(lambda m, x, y: F.cross_entropy(m.a(x), y))
    run = private(model, data=[(torch.randn(N), 1)] * N)
    monkeypatch.setattr(recording, "_is_at_hand", lambda flag: False)
    for padded in False, False, True:
        for x, y in run.loader:
            run.model(x, y.where(torch.arange(N) > 0, -100) if padded else y).backward()
            run.optimizer.step()
        assert ["count of targets" in d for d in run.engine.report(1e-5).doubts] == [True] * padded


def test_a_use_that_first_appears_later_is_probed_too():
    model = one(
        lambda m, x: Leak.apply(m.b(x)) if m.late else m.a(x), b=nn.Linear(N, N), late=False
    )
    run, x = private(model), torch.randn(N, N)
    assert clipped(run, [x]).any()
    model.late = True
    with pytest.raises(ValueError, match=f"'b.weight'.*{MIXES}"):
        clipped(run, [x])


def test_an_evaluation_may_do_anything():
    run = private(between(lambda h: h - h.mean(0)))
    assert run.model(torch.randn(N, N)).shape == (N, N)


def test_set_up():
    with pytest.raises(ValueError, match="statistics over the batch"):
        private(nn.BatchNorm1d(N))
    with pytest.raises(ValueError, match="has Opacus's hooks"):
        private(GradSampleModule(nn.Linear(N, N))._module)
    with pytest.raises(ValueError, match="no tensor among the model's arguments"):
        private(one(lambda m, rows: m.a(torch.tensor(rows)))).model([[0.0] * N])
