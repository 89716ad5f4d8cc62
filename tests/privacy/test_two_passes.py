"""Under checkpoints, a script's backward pass runs twice and keeps few of its terms."""

import functools
import itertools

import pytest
import torch
from one_pass_support import (
    SIZE,
    Net,
    assert_exact,
    clipped,
    default_losses,
    own_batches,
    private,
    score,
    summed,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import lsops
from lsops.privacy._clipping.one_pass import two_passes


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(two_passes, "_LEAST", 1)
    monkeypatch.setattr(two_passes, "_BYTES_EACH", 0)


def network(dropout=0.0, again=(), hook=None):
    """Its table is also its head, and ``again`` has the blocks that run a second time."""

    def forward(m, ids):
        x = m.table(ids) + m.places.tanh()
        for number in (*range(4), *again):
            x = x + checkpoint(m.blocks[number], x, use_reentrant=False)
        if hook and x.requires_grad:
            x.register_hook(hook)
        return x @ m.table.weight.T

    def block():
        layers = nn.LayerNorm(8), nn.Linear(8, 24), nn.Tanh(), nn.Dropout(dropout), nn.Linear(24, 8)
        return nn.Sequential(*layers)

    torch.manual_seed(0)
    parts = {"table": nn.Embedding(11, 8), "blocks": nn.ModuleList(block() for _ in range(4))}
    return Net(forward, places=torch.randn(3, 8), **parts).double()


def ids(device="cpu"):
    return [torch.randint(11, (SIZE, 3), generator=torch.Generator().manual_seed(1)).to(device)]


def passes_in(run, hooked):
    clipped(run, ids())
    hooked.clear()
    clipped(run, ids())
    return len(hooked)


def two_views(model, inputs):
    return score(model(inputs[0])) + score(model(inputs[0].flip(1)))


@pytest.mark.parametrize("again", [(), (0, 3)])
@pytest.mark.parametrize("losses", [default_losses, two_views])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_sum_is_that_of_each_example_alone(again, losses, reduction):
    hooked = []
    model = network(again=again, hook=hooked.append)
    assert passes_in(assert_exact(model, ids(), losses, loss_reduction=reduction), hooked) == 2


@pytest.mark.parametrize("strategy", ["noise_then_smooth", "sharpen"])
def test_dropout_and_sharpening_are_as_in_one_pass(strategy, monkeypatch, device):
    def one_step():
        options = {"optimizer": lambda params: lsops.optim.LSSGD(params, lr=0, sigma=1, dim=-1)}
        model = network(dropout=0.3).to(device)
        run = private(model, strategy=strategy, noise=lsops.NoiseStream(0), **options)
        return clipped(run, ids(device))

    found = one_step()
    monkeypatch.setattr(two_passes, "_LEAST", 1 << 60)
    torch.testing.assert_close(found, one_step(), rtol=0, atol=1e-10)


def test_the_bound_holds_if_the_second_pass_is_larger():
    gains = itertools.repeat(1)
    run = private(network(hook=lambda grad: grad * next(gains)), max_grad_norm=0.5)
    clipped(run, ids())
    gains = iter([1, 100])
    assert 0.499 < clipped(run, [ids()[0][:1]]).norm() <= 0.5
    assert next(gains, None) is None


def test_an_example_that_is_not_finite_is_dropped():
    run, gains = private(network(), loss_reduction="sum"), torch.ones(SIZE)
    gains[0] = torch.nan
    found = clipped(run, ids(), lambda model, inputs: default_losses(model, inputs) * gains)
    torch.testing.assert_close(found, clipped(run, [ids()[0][1:]]))


def test_parts_add_up_and_zero_grad_drops_them():
    run, (batch,) = private(network()), ids()
    expected = clipped(run, [batch])
    score(run.model(batch)).mean().backward()
    run.optimizer.zero_grad()
    for part in batch.split(3):
        score(run.model(part)).mean().backward()
    with own_batches():
        run.optimizer.step()
    torch.testing.assert_close(summed(run), expected)


@pytest.mark.parametrize("clears", [False, True])
def test_a_second_pass_that_fails_releases_nothing(clears):
    def interrupt(grad):
        if next(fails):
            raise KeyboardInterrupt

    def watch(layer, args, output):
        if output.requires_grad:
            output.register_hook(interrupt)

    model, fails = network(), itertools.repeat(False)
    model.blocks[1].register_forward_hook(watch)
    run = private(model)
    expected = clipped(run, ids())
    fails = iter([False, True])
    with pytest.raises(KeyboardInterrupt):
        clipped(run, ids())
    if not clears:
        with pytest.raises(RuntimeError, match="runs twice"):
            run.optimizer.step()
    fails = itertools.repeat(False)
    torch.testing.assert_close(clipped(run, ids()), expected)
    assert run.engine.steps == 2


def test_a_retained_gradient_or_graph_takes_one_pass():
    hooked = []
    run, (batch,) = private(network(hook=hooked.append)), ids()
    expected = clipped(run, [batch])
    hooked.clear()
    (output := run.model(batch)).retain_grad()
    score(output).mean().backward()
    assert len(hooked) == 1

    run.optimizer.zero_grad()
    half = score(run.model(batch)).mean() / 2
    half.backward(retain_graph=True)
    half.backward()
    with own_batches():
        run.optimizer.step()
    torch.testing.assert_close(summed(run), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "hooks"},
        {"mechanism": "laplace"},
        {"clipping": "per_layer", "max_grad_norm": [1.0] * 26},
    ],
)
def test_other_ways_of_clipping_take_one_pass(options):
    hooked = []
    assert passes_in(private(network(hook=hooked.append), **options), hooked) == 1


def test_a_backward_function_that_uses_up_its_state_takes_one_pass():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.slope = 2 * x
            return x * x

        @staticmethod
        def backward(context, grad):
            return context.slope.mul_(grad)

    def total(square):
        return clipped(private(network()), ids(), lambda m, x: square(m(x[0])).mean((1, 2)))

    torch.testing.assert_close(total(Fused.apply), total(torch.square))


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.tanh.default])


@pytest.mark.parametrize("options", [{}, {"context_fn": SELECTIVE}, {"debug": True}])
def test_a_checkpoint_in_the_loss_takes_one_pass_if_it_can_run_only_once(options):
    def losses(model, inputs):
        logits = model(inputs[0])
        return score(checkpoint(lambda x: x.tanh().sin(), logits, use_reentrant=False, **options))

    hooked = []
    run = assert_exact(network(hook=hooked.append), ids(), losses)
    hooked.clear()
    clipped(run, ids(), losses)
    assert len(hooked) == (1 if options else 2)
