"""Through real models, one more example moves the clipped sum by at most the bound."""

import contextlib

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from one_pass_support import Net, clipped, private, summed
from torch import nn

from lsops import NoiseStream
from lsops.optim import LSSGD
from lsops.privacy import gaussian_std
from lsops.privacy._classic.audit import epsilon_lower_bound
from lsops.privacy._clipped_sum import ClippedSum
from lsops.privacy._distributed.ranks import Ranks

WIDTH, POSITIONS = 48, 4
PRECISIONS = ["float64", "float32", "bfloat16 weights", "bfloat16 autocast", "reduced matmul"]


def tied():
    """Both uses of the table reach the output directly, so that their terms can cancel too."""
    return Net(
        lambda m, x, ids: torch.cat([m.table(ids), x @ m.table.weight.T], -1),
        table=nn.Embedding(WIDTH, WIDTH),
    )


def on_features(*layers):
    return Net(lambda m, x, ids: m.net(x), net=nn.Sequential(*layers))


def on_pixels(*layers):
    def forward(m, x, ids):
        return m.net(x.mT.unflatten(2, (2, 2))).flatten(2).mT

    return Net(forward, net=nn.Sequential(*layers))


MODELS = {
    "wide": lambda: on_features(nn.Linear(WIDTH, WIDTH, bias=False)),
    "narrow": lambda: on_features(nn.Linear(WIDTH, 2)),
    "one position": lambda: Net(lambda m, x, ids: m.a(x[:, :1]), a=nn.Linear(WIDTH, WIDTH)),
    "deep": lambda: on_features(
        nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
    ),
    "pointwise convolution": lambda: on_pixels(nn.Conv2d(WIDTH, WIDTH, 1, bias=False)),
    "convolutions": lambda: on_pixels(
        nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
        nn.GroupNorm(2, WIDTH),
        nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
    ),
    "tied": tied,
    "weight norm": lambda: on_features(
        nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH, bias=False))
    ),
}


@contextlib.contextmanager
def matmul_precision(name):
    usual = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(usual)


def batch(width, seed, input_scale, grad_scale, gap, poison):
    """Inputs, tokens and the outputs' gradients. The last example's positions cancel to ``gap``."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    x, grad = draw(3, POSITIONS, WIDTH), draw(3, POSITIONS, width)
    ids = torch.randint(WIDTH, (3, POSITIONS), generator=generator)
    if gap is not None:
        ids[2] = ids[2, 0]
        x[2] = x[2, 0] + gap * draw(POSITIONS, WIDTH)
        signs = torch.tensor([1.0, -1.0]).repeat(POSITIONS // 2)[:, None]
        grad[2] = signs * grad[2, 0] + gap * draw(POSITIONS, width)
    x[2] *= input_scale
    grad[2] *= grad_scale
    if poison is not None:
        (x, grad)[seed % 2][2, 0, 0] = poison
    return x, ids, grad


def mover(name, precision, device):
    """A function that gives how far a drawn example moves the sum, over the bound."""
    dtype = {"float64": torch.float64, "bfloat16 weights": torch.bfloat16}.get(precision)
    model = MODELS[name]().to(device, dtype or torch.float32)
    x = torch.zeros(1, POSITIONS, WIDTH).to(next(model.parameters()))
    width = model(x, x[..., 0].long()).shape[-1]
    run = private(model, loss_reduction="sum")

    def losses(model, inputs):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16 autocast"):
            return (model(*inputs[:2]) * inputs[2]).sum((1, 2))

    def move(bound, *drawn):
        features, ids, grad = batch(width, *drawn)
        inputs = [features.to(x), ids.to(device), grad.to(x)]
        run.optimizer.max_grad_norm = bound
        with matmul_precision("medium" if precision == "reduced matmul" else "highest"):
            joined = clipped(run, inputs, losses)
            # In a batch of the same shape, so that torch rounds the other examples alike.
            inputs[0][2], inputs[2][2] = inputs[0][0], 0
            return float((joined - clipped(run, inputs, losses)).norm()) / bound

    return move


SCALES = st.sampled_from([1e-30, 1e-22, 1e-10, 1.0, 1e3, 1e6, 1e10, 1e18, 1e25, 1e37])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_one_more_example_moves_the_sum_by_at_most_the_bound(device, name, precision):
    move, moves = mover(name, precision, device), []

    @settings(max_examples=10)
    @given(
        st.sampled_from([1e-3, 1.0, 30.0]),
        st.integers(0, 999),
        SCALES,
        SCALES,
        st.sampled_from([None, 0.0, 1e-9, 1e-6, 1e-4, 1e-3, 1e-2, 0.1]),
        st.sampled_from([None, None, None, torch.nan, torch.inf]),
    )
    @example(1.0, 0, 1.0, 1e3, None, None)
    @example(1.0, 0, 1e3, 1e6, 1e-4, None)
    @example(1.0, 1, 1e-25, 1e30, None, None)
    def check(bound, seed, input_scale, grad_scale, gap, poison):
        moves.append(move(bound, seed, input_scale, grad_scale, gap, poison))
        assert moves[-1] <= 1.001

    check()
    assert max(moves) > 0.8  # the margins do not throw ordinary examples away


def audited_epsilon(canaries=400, guesses=100):
    """Canary i is token i, whose huge gradient is in row i of a table that has two uses."""
    coins = torch.rand(canaries, generator=torch.Generator().manual_seed(0)) < 0.5
    model = Net(
        lambda m, ids: m.table(ids) + nn.functional.one_hot(ids, canaries).float() @ m.table.weight,
        table=nn.Embedding.from_pretrained(torch.zeros(canaries, 8), freeze=False),
    )
    members = coins.nonzero()
    run = private(
        model,
        data=members,
        batch=len(members),
        optimizer=lambda params: LSSGD(params, lr=1, sigma=0),
        noise_multiplier=gaussian_std(sensitivity=1, epsilon=1, delta=1e-5),
        noise=NoiseStream(1),
    )
    for ids in run.loader:
        (-1e4 * run.model(ids)).mean().backward()
        run.optimizer.step()
    assert summed(run).any()
    ranked = coins[model.table.weight.sum(1).argsort()]
    correct = int((~ranked[: guesses // 2]).sum() + ranked[-guesses // 2 :].sum())
    return epsilon_lower_bound(canaries, guesses, correct, 1e-5, 0.95)


@pytest.mark.filterwarnings("ignore:the sampling rate is")
@pytest.mark.parametrize("sabotage", [None, "noise", "clipping"])
def test_an_audit_stays_under_epsilon_1_until_sabotage(sabotage, monkeypatch):
    release, add = Ranks.release, ClippedSum._add_weighted

    def add_too_much(self, *args):
        add(self, *args)
        self.tensors[0].mul_(10)

    if sabotage == "noise":
        monkeypatch.setattr(Ranks, "release", lambda *args: release(*args) / 10)
    elif sabotage == "clipping":
        monkeypatch.setattr(ClippedSum, "_add_weighted", add_too_much)
    assert (audited_epsilon() > 1) == (sabotage is not None)
