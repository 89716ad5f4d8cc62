"""A step's sum is that of each unit collated and run alone, by either route."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from run_support import (
    Apply,
    Tagger,
    classify,
    clip,
    definition,
    each,
    mlp,
    one_step,
    pad_left,
    pad_right,
    sentences,
    start,
    table,
    token_losses,
    unit_gradients,
)
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Subset, TensorDataset, default_collate

import reference
from lsops.optim import LSSGD
from lsops.privacy import sequence_cross_entropy
from optional import require

WEIGHTS = torch.tensor([1.0, 50.0, 3.0], dtype=torch.float64)


def gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return classify(model, batch) + slope.square().sum(1)


def adversarial(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(each(model(x), batch[1]).sum(), x)
    return each(model(batch[0] + 0.1 * slope.sign()), batch[1])


def contrastive(model, batch):
    out = model(batch[0])
    return each(out @ out.T, torch.arange(len(out))) + out.square().sum(1)


def guarded(model, batch):
    losses = classify(model, batch)
    if not losses.isfinite().all() or batch[1].max() > 2:
        raise FloatingPointError
    return losses


def branching(model, batch):
    return classify(model, batch) * (3 if (batch[1] == 1).any() else 1)


def in_place(model, batch):
    batch[0].mul_(2)
    return classify(model, batch)


def through_numpy(model, batch):
    x = batch[0].numpy()
    return each(model(torch.from_numpy(x / np.abs(x).max())), batch[1])


def trimmed(model, batch):
    return classify(model, batch) * model(batch[0])[:, : batch[1].max() + 1].sum(1)


def log_prob(model, batch):
    return -torch.distributions.Categorical(logits=model(batch[0])).log_prob(batch[1])


def pull(model, batch):
    return classify(model, batch) + sum((p - 1).square().sum() for p in model.parameters())


def reentrant(model, batch):
    return each(checkpoint(model, batch[0].requires_grad_(), use_reentrant=True), batch[1])


SOUND_LOSSES = {
    "plain": classify,
    "a column": lambda m, b: classify(m, b)[:, None],
    "several for each row": lambda m, b: (m(b[0]) - b[0][:, :3]).square(),
    "weights for each row": lambda m, b: classify(m, b) * WEIGHTS[b[1]],
    "forward itself": lambda m, b: each(m.forward(b[0]), b[1]),
    "two calls": lambda m, b: classify(m, b) + m(-b[0]).square().sum(1),
    "checkpoint": lambda m, b: each(checkpoint(m, b[0], use_reentrant=False), b[1]),
    "a pull on the weights": pull,
    "log_prob": log_prob,
    "guarded": guarded,
    "in place": in_place,
}
OTHER_LOSSES = {
    "a mean": lambda m, b: classify(m, b).mean(),
    "class weights": lambda m, b: functional.cross_entropy(m(b[0]), b[1], WEIGHTS),
    "a root of the mean": lambda m, b: m(b[0]).square().mean().sqrt(),
    "over the batch's size": lambda m, b: classify(m, b) / len(b[0]),
    "by the row's place": lambda m, b: classify(m, b) * (1 + torch.arange(len(b[0]))),
    "over a float": lambda m, b: classify(m, b) / b[0].abs().max().item(),
    "over a list": lambda m, b: classify(m, b) / (1 + sum(b[1].tolist())),
    "over a count": lambda m, b: classify(m, b) / (1 + len(b[1][b[1] == 1])),
    "mixup": lambda m, b: each(m(0.6 * b[0] + 0.4 * b[0].flip(0)), b[1]),
    "a gradient penalty": gradient_penalty,
    "adversarial": adversarial,
    "contrastive": contrastive,
    "a branch": branching,
    "a slice": trimmed,
    "through NumPy": through_numpy,
    "reentrant": reentrant,
}
LOSSES = SOUND_LOSSES | OTHER_LOSSES


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(24))

    def forward(self, x):
        return Doubled.apply(x, self.weight)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(24, 24) for _ in range(2))

    def forward(self, x):
        out, choice = torch.zeros_like(x), x[:, 0] > 0
        for expert, rows in zip(self.experts, (choice, ~choice), strict=True):
            if rows.any():
                out[rows] = expert(x[rows])
        return out


def convolution():
    layers = nn.Conv1d(12, 48, 1), nn.Tanh(), nn.Conv1d(48, 24, 2), nn.GroupNorm(2, 24)
    return nn.Sequential(nn.Unflatten(1, (12, 2)), *layers, nn.Flatten())


SOUND_LAYERS = {
    "none": nn.Identity,
    "norm": lambda: nn.LayerNorm(24),
    "convolution": convolution,
    "experts": Experts,
}
OTHER_LAYERS = {
    "centring": lambda: Apply(lambda h: h - 0.5 * h.mean(0)),
    "a kernel": Kernel,
}
LAYERS = SOUND_LAYERS | OTHER_LAYERS


def mixing(records):
    x, y = default_collate(records)
    return 0.7 * x + 0.3 * x.roll(1, 0), y


def scaling(records):
    x, y = default_collate(records)
    return x / x.abs().max(), y


COLLATORS = {
    "default": None,
    "own": lambda records: tuple(default_collate(records)),
    "mixup": mixing,
    "scaling": scaling,
}


def check(model, records, loss, collate=None, units=None, bound=0.7, **options):
    found = one_step(model, records, loss, bound, collate, units, **options)
    expected = definition(model, records, loss, bound, collate, units)
    assert expected.norm() > 0
    assert_close(found.total, expected, rtol=0, atol=1e-7)
    return found.warnings


@pytest.mark.parametrize("units", [None, [0, 1, 2, 1, 3, 3, 3, 4, 0, 5, 6, 3]])
@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_gives_the_definition_and_sound_ones_in_one_pass(name, units):
    told = check(mlp(), table(), LOSSES[name], units=units)
    assert len(told) == (name in OTHER_LOSSES)
    assert all(re.search(rf"one at a time.*{Path(__file__).name}:\d+.*; ", text) for text in told)


@pytest.mark.parametrize("name", LAYERS)
def test_any_layer_gives_the_definition(name):
    told = check(mlp(LAYERS[name]()), table(), classify, units=[0, 0, 1, 1, 2, 2, *range(3, 9)])
    assert len(told) == (name in OTHER_LAYERS)


@pytest.mark.parametrize("name", COLLATORS)
def test_no_collator_mixes_units_or_costs_the_one_pass(name):
    assert not check(mlp(), table(), classify, COLLATORS[name], [0, 0, 0, 1, 1, *range(2, 9)])


def pooled(model, ids):
    return each(model(ids).mean(1), ids.max(1).values)


def token_mean(model, ids):
    return functional.cross_entropy(model(ids).mT, ids, ignore_index=0)


TEXT_LOSSES = {
    "masked": token_losses,
    "pooled": pooled,
    "token mean": token_mean,
    "last place": lambda m, x: each(m(x)[:, -1], x.max(1).values),
    "each token": lambda m, x: m(x).square().sum(2) * (x > 0),
}


@pytest.mark.parametrize("collate", [pad_right, pad_left])
@pytest.mark.parametrize("name", TEXT_LOSSES)
def test_padding_changes_no_gradient(name, collate):
    told = check(Tagger(), sentences(), TEXT_LOSSES[name], collate)
    assert len(told) == (collate is pad_left or name not in ("masked", "last place"))


@given(
    loss=st.sampled_from([*LOSSES, *TEXT_LOSSES]),
    layer=st.sampled_from(list(LAYERS)),
    collate=st.sampled_from(list(COLLATORS)),
    counts=st.lists(st.integers(1, 4), min_size=2, max_size=6),
    bound=st.sampled_from([None, 0.01, 1.0, 100.0]),
    part_size=st.sampled_from([None, 4, 7]),
    mechanism=st.sampled_from(["gaussian", "laplace"]),
    outlier=st.sampled_from([1, 1e3]),
    seed=st.integers(0, 1000),
)
@settings(max_examples=150)
def test_the_sum_is_the_definition_and_one_unit_moves_it_by_the_bound(
    loss, layer, collate, counts, bound, part_size, mechanism, outlier, seed
):
    torch.manual_seed(seed)
    units = [unit for unit, count in enumerate(counts) for _ in range(count)]
    if loss in TEXT_LOSSES:
        model, records, function = Tagger(), sentences(len(units)), TEXT_LOSSES[loss]
        collator = (pad_left, pad_right)[seed % 2]
        records[0] = torch.randint(1, 20, (16,)) if outlier > 1 else records[0]
    else:
        model, records, function = mlp(LAYERS[layer]()), list(table(len(units))), LOSSES[loss]
        collator, records[0] = COLLATORS[collate], (records[0][0] * outlier, records[0][1])
    order, sums = 1 + (mechanism == "gaussian"), []
    for first in 0, counts[0]:
        arguments = model, records[first:], function, bound, collator, units[first:]
        sums.append(one_step(*arguments, {"mechanism": mechanism}, part_size=part_size).total)
        assert_close(sums[-1], definition(*arguments, order), rtol=1e-6, atol=1e-7)
    assert (sums[0] - sums[1]).norm(order) <= 1.001 * (bound or 1)


@pytest.mark.parametrize("loss", [classify, LOSSES["a mean"]])
@pytest.mark.parametrize("bound", [None, 0.3, [0.1, 0.2, 0.3, 0.05]])
def test_each_kind_of_clipping(loss, bound):
    check(mlp(), table(), loss, bound=bound, units=[*range(6), *range(6)])


@pytest.mark.filterwarnings("ignore:units are worked")
@pytest.mark.parametrize("loss", [classify, LOSSES["a mean"]])
@pytest.mark.parametrize("strategy", ["noise_then_smooth", "smooth_then_noise"])
def test_smoothing_comes_before_or_after_clipping(loss, strategy):
    def smoothed(grads):
        return [torch.from_numpy(reference.solve(grad, 1.0).astype(float)) for grad in grads]

    model, data = mlp(), table(10)
    gradients, sizes = unit_gradients(model, data, loss), [p.numel() for p in model.parameters()]
    if strategy == "smooth_then_noise":
        total = sum(clip(smoothed(gradient), None) for gradient in gradients)
    else:
        total = torch.cat(smoothed(sum(clip(g, None) for g in gradients).split(sizes)))
    before = nn.utils.parameters_to_vector(model.parameters())
    list(start(model, LSSGD, data, loss, noise_multiplier=0, steps=1, strategy=strategy)[0])
    assert_close(before - nn.utils.parameters_to_vector(model.parameters()), total * 0.01 / 10)


@pytest.mark.parametrize("loss", [classify, LOSSES["a mean"]])
def test_a_unit_that_is_not_finite_adds_nothing(loss):
    data = table()
    data.tensors[0][-1, 0] = data.tensors[0][0, 1] = torch.nan
    check(mlp(), data, loss)


def test_what_a_branch_does_only_on_a_later_batch_is_seen_there():
    def loss(model, batch):
        return classify(model, batch) * (5 if batch[0].abs().max() > 50 else 1)

    data = table(12)
    data.tensors[0][-1] = 100
    (told,) = check(mlp(), data, loss, bound=100, part_size=4)
    assert "batch[0].abs().max() > 50" in told


def test_padding_that_first_appears_in_a_later_part_is_tested_there():
    records = [torch.randint(1, 20, (5,)) for _ in range(7)] + [torch.randint(1, 20, (3,))]
    (told,) = check(Tagger(), records, pooled, pad_right, part_size=4)
    assert "padding" in told


def test_padding_is_tested_on_a_row_that_has_a_gradient():
    def loss(model, ids):
        return model(ids).mean((1, 2)) * ((ids > 0).sum(1) == 4)

    records = [torch.randint(1, 20, (length,)) for length in (6, 1, 4, 2, 6)]
    assert check(Tagger(), records, loss, pad_right)


@dataclass
class Batch:
    ids: torch.Tensor
    names: list
    scale: float = 2.0


def time_major(records):
    ids = pad_sequence([record.pop("ids") for record in records])
    return Batch(ids, [record["name"] for record in records])


def test_rows_on_the_second_axis_and_values_that_the_loss_leaves_alone():
    records = [{"ids": ids, "name": "x" * len(ids)} for ids in sentences()]
    assert not check(Tagger(), records, lambda m, b: token_losses(m, b.ids.T) * b.scale, time_major)

    def by_names(model, batch):
        return token_losses(model, batch.ids.T) / max(map(len, batch.names))

    (told,) = check(Tagger(), records, by_names, time_major)
    assert "batch['names']" in told


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_a_total_from_the_collator_is_the_unit_s_own(kind):
    def collate(rows):
        return pad_right(rows), kind(sum(map(len, rows)))

    assert check(Tagger(), sentences(), lambda m, b: token_losses(m, b[0]) / b[1], collate)


@pytest.mark.parametrize(
    ("collate", "unpack"),
    [
        (None, lambda x: x),
        (list, lambda rows: rows[0][None]),
        (lambda rows: torch.cat(rows)[None], lambda x: x),
        (torch.nested.nested_tensor, lambda x: x.to_padded_tensor(0)),
    ],
    ids=["unpadded", "a list", "packed", "nested"],
)
def test_batches_without_rows_go_one_at_a_time(collate, unpack):
    assert check(Tagger(), sentences(), lambda m, b: token_losses(m, unpack(b)), collate)


def test_records_come_one_at_a_time_from_a_data_set_whose_batches_mix_them():
    class Scaled(TensorDataset):
        def __getitems__(self, rows):
            return list(zip(*scaling([self[row] for row in rows]), strict=True))

    assert not check(mlp(), Scaled(*table().tensors), classify)
    assert not check(mlp(), Subset(Subset(table(), range(2, 12)), [5, -1, 2, 0]), classify)


def test_a_parameter_without_elements_and_a_sparse_table():
    model = Tagger()
    model.words.sparse, model.none = True, nn.Parameter(torch.empty(1, 0, dtype=torch.float64))

    def loss(model, ids):
        return torch.cat([token_losses(model, ids)[:, None], model.none.expand(len(ids), 0)], 1)

    for size in 1, 3:
        assert not check(model, sentences(size), loss, pad_right)
        check(model, sentences(size), lambda m, b: loss(m, b).sum(), pad_right)


@pytest.mark.parametrize("collate", [pad_right, pad_left])
def test_a_language_model_with_its_mask_and_dropout_off(collate):
    hf = require("transformers")
    config = hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, use_cache=False)
    model = hf.GPT2LMHeadModel(config).double().eval()

    def loss(model, ids):
        logits = model(input_ids=ids, attention_mask=ids > 0).logits
        labels = ids.where(ids > 0, -100)
        return sequence_cross_entropy(logits, labels, shift=True, reduction="none")

    records = [torch.randint(1, 20, (4,)) for _ in range(4)] + sentences(8)
    assert len(check(model, records, loss, collate, part_size=4)) == (collate is pad_left)


@pytest.mark.parametrize("collate", [pad_right, pad_left])
def test_autocast_in_the_loss_does_not_blunt_the_experiment(collate):
    model = Tagger().float()
    model.places.weight.data *= 3e-3  # less than bfloat16 could tell
    model.places.requires_grad_(False)

    def loss(model, ids):
        with torch.autocast("cpu", torch.bfloat16):
            return token_losses(model, ids)

    records = sentences()
    found, expected = (f(model, records, loss, 1.0, collate) for f in (one_step, definition))
    assert (found.total - expected).norm() < 0.02 * expected.norm()
    assert len(found.warnings) == (collate is pad_left)


def noisy(model, batch):
    x, y = batch
    times = torch.randint(10, (len(x),))
    return each(model(x + torch.randn_like(x) * times[:, None]), y)


RANDOM = {
    "dropout": (lambda m, b: each(functional.dropout(m(b[0])), b[1]), True),
    "diffusion": (noisy, True),
    "a shared draw that never matters": (
        lambda m, b: classify(m, b) * (2 if torch.rand([]) < 0.0 else 1),
        True,
    ),
    "a shared draw": (lambda m, b: classify(m, b) * (2 if torch.rand([]) < 0.1 else 1), False),
    "Python's": (lambda m, b: classify(m, b) * (2 if random.random() < 0.01 else 1), False),
}


@pytest.mark.parametrize("name", RANDOM)
def test_draws_keep_the_one_pass_if_each_row_has_its_own(name):
    loss, is_fast = RANDOM[name]
    assert len(one_step(mlp(), table(), loss, 1.0).warnings) == (not is_fast)


def test_views_are_clipped_as_one_unit():
    class Turning:
        """Gives each record with alternating signs."""

        def __init__(self, data):
            self.data, self.sign = data, 1

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            self.sign = -self.sign
            return self.data[index][0] * self.sign, self.data[index][1]

    model, data = mlp(), table(5)
    both = [(x * sign, y) for x, y in data for sign in (1, -1)]
    expected = definition(model, both, classify, 0.5, units=[k // 2 for k in range(10)])
    assert_close(one_step(model, Turning(data), classify, 0.5, views=2).total, expected)


def test_a_term_that_is_switched_on_later_is_tested_then():
    def loss(model, ids):
        return token_losses(model, ids) + weight * pooled(model, ids)

    model, records, weight = Tagger(), sentences(), 0.0
    run, _, optimizer = start(
        model, torch.optim.SGD, records, loss, {"collate_fn": pad_right}, noise_multiplier=0
    )
    optimizer.param_groups[0]["lr"] = 0
    with pytest.warns(UserWarning, match="padding"):  # noqa: PT031
        for step in run:
            found = torch.cat([param.grad.flatten() for param in model.parameters()]) * 10
            assert_close(found, definition(model, records, loss, None, pad_right))
            weight = max(step - 2, 0) / 10


def test_a_term_that_only_low_draws_switch_on_is_tested():
    def loss(model, ids):
        is_masked = torch.rand(len(ids)) < 0.3
        return token_losses(model, ids) + is_masked * pooled(model, ids)

    (told,) = one_step(Tagger(), sentences(), loss, 1.0, pad_right).warnings
    assert "padding" in told


def test_padding_that_changes_only_some_rows_is_found():
    def loss(model, ids):
        is_affected = (ids > 0).sum(1) == 5
        return token_losses(model, ids) + is_affected * pooled(model, ids)

    assert check(Tagger(), sentences(), loss, pad_right)


@pytest.mark.parametrize("is_sound", [True, False])
def test_bfloat16_weights_do_not_blunt_the_experiment(is_sound):
    def loss(model, ids):
        return token_losses(model, ids) * (1 if is_sound else 100 / (100 + ids.shape[1]))

    model, records = Tagger().bfloat16(), [torch.randint(1, 20, (n,)) for n in (9, 8, 9, 8)]
    assert len(one_step(model, records, loss, 1.0, pad_right).warnings) == (not is_sound)


@pytest.mark.parametrize("is_sound", [True, False])
@pytest.mark.parametrize("residual", [0, 1e-4])
def test_rounding_that_a_small_residual_magnifies_is_no_gap(residual, is_sound):
    model, x = nn.Linear(6, 1), torch.randn(12, 6)

    def predict(model, x):
        ulps = 2.0**-23 if x.dtype == torch.float32 else 2.0**-52
        return (model(x) + 30) * (1 + (len(x) > 1) * (4 * ulps if is_sound else 1e-6))

    def loss(model, batch):
        return (predict(model, batch[0]) - batch[1]).square()[:, 0]

    records = TensorDataset(x, model(x).detach() + 30 + residual)
    assert len(one_step(model, records, loss, 1.0).warnings) == (not is_sound)
    assert model.weight.dtype == torch.float32


def test_a_clear_gap_stands_although_float64_has_none():
    def loss(model, batch):
        return classify(model, batch) * (len(batch[0]) if batch[0].dtype == torch.float32 else 1)

    records = TensorDataset(torch.randn(12, 6), torch.arange(12) % 3)
    assert one_step(mlp().float(), records, loss, 1.0).warnings


def test_a_model_that_comes_to_fit_every_unit_keeps_the_one_pass():
    sizes = []

    def hinge(model, batch):
        sizes.append(len(batch[0]))
        return functional.multi_margin_loss(model(batch[0]), batch[1], reduction="none")

    y = torch.arange(12) % 3
    data = TensorDataset(9 * functional.one_hot(y, 6).double(), y)
    settings = {"noise_multiplier": 0, "batch_size": 12, "steps": 63}
    run, model, _ = start(data=data, loss=hinge, **settings)
    for step in run:
        if step == 40:
            sizes.clear()
            assert not hinge(model, data.tensors).any()
    assert set(sizes) == {12}


def test_a_key_that_some_records_lack():
    def loss(model, batch):
        return each(model(batch["x"]), batch["y"]) * batch.get("weight", 1)

    records = [{"x": x, "y": y, "weight": 0.01} for x, y in table()]
    del records[0]["weight"]
    assert check(mlp(), records, loss)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_loss_that_fails_on_one_row(reduction):
    def loss(model, batch):
        logits, targets = model(batch[0])[:, :1].squeeze(), (batch[1] > 0).double()
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction=reduction)

    model, data = mlp(), table()
    found = one_step(model, data, loss, 0.5)
    assert_close(found.total, definition(model, data, loss, 0.5, lambda r: default_collate(r * 2)))
    assert len(found.warnings) == (reduction == "mean")


def test_a_collator_that_draws_is_padded_on_its_own_side():
    def collate(rows):
        ids = pad_right(rows)
        return ids, ids.where((torch.rand(ids.shape) < 0.3) & (ids > 0), -100)

    def loss(model, batch):
        return sequence_cross_entropy(model(batch[0]), batch[1], reduction="none")

    assert not any(one_step(Tagger(), sentences(), loss, 1, collate).warnings for _ in range(20))


def test_a_maximum_that_padding_wins_in_one_late_row_is_found():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(20, 3, dtype=torch.float64)
            self.words.weight.data = torch.arange(20.0).double()[:, None].repeat(1, 3)
            self.words.weight.data[19] = -1

        def forward(self, ids):
            return self.words(ids).amax(1)

    records = [torch.randint(1, 19, (2 + place % 4,)) for place in range(80)]
    records[-6] = torch.full((4,), 19)
    (told,) = check(Pooling(), records, lambda m, x: m(x).sum(1), pad_right, part_size=40)
    assert "padding" in told


@pytest.mark.parametrize(("side", "stride"), [(2, 1), (3, 2), (5, 1), (9, 1)])
def test_a_unit_s_images_under_each_form_of_a_convolution_s_gradient(side, stride):
    layers = nn.Conv2d(16, 48, 3, stride, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    data = TensorDataset(torch.randn(8, 16, side, side + 1).double(), torch.arange(8))
    assert not check(
        nn.Sequential(*layers).double(), data, classify, units=[0, 0, 1, 1, 2, 2, 2, 3]
    )


def test_a_model_that_insists_on_bfloat16_keeps_the_one_pass():
    def loss(model, batch):
        return each(model(batch[0].bfloat16()).float(), batch[1])

    model, data = mlp().bfloat16(), table()
    found, expected = one_step(model, data, loss, 0.5), definition(model, data, loss, 0.5)
    assert (found.total - expected).norm() < 0.02 * expected.norm()
    assert not found.warnings


class WideAndCheckpointed(nn.Module):
    """Its experiments compare sketches. ``leak`` changes one weight's gradient, and no loss."""

    def __init__(self, leak):
        super().__init__()
        self.words, self.leak = nn.Embedding(300, 256), leak
        self.first, self.second = nn.Linear(256, 280), nn.Linear(280, 256, bias=False)

    def block(self, hidden):
        hidden = self.first(hidden).tanh()
        extra = self.second(hidden.detach()) * self.leak * len(hidden)
        return self.second(hidden) + extra - extra.detach()

    def forward(self, ids):
        hidden = checkpoint(self.block, self.words(ids), use_reentrant=False)
        return hidden.mean(1) @ self.words.weight.T


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("leak", [0, 1e-3])
def test_an_experiment_under_a_checkpoint_judges_wide_layers(leak, tokens):
    model = WideAndCheckpointed(leak).double()
    data = TensorDataset(torch.randint(300, (4, tokens)), torch.arange(4))
    found, expected = one_step(model, data, classify, 0.1), definition(model, data, classify, 0.1)
    assert (found.total - expected).norm() < 1e-9 * expected.norm()
    assert ["is not its gradient alone" in each for each in found.warnings] == [True] * bool(leak)


def test_a_layer_with_its_own_bound_is_judged_by_that():
    def loss(model, batch):
        x, y = batch
        return 1e4 * each(model[0](x), y) + 1e-2 * model[1](x)[:, 0] * (3 - 2 * (len(x) % 2))

    model = nn.ModuleList(nn.Linear(6, 3, bias=False) for _ in range(2)).double()
    data, bounds = table(), [0.1, 0.1]
    assert_close(one_step(model, data, loss, bounds).total, definition(model, data, loss, bounds))


@pytest.mark.filterwarnings("ignore:units are worked")
def test_a_parameter_of_the_loss_trains_on_after_a_pass_that_torch_did_not_show():
    class Nothing(torch.autograd.Function):
        forward = staticmethod(lambda context, losses, bias: losses.clone())
        backward = staticmethod(lambda context, grad: (grad, torch.zeros(24).double()))

    def loss(model, batch):
        losses = classify(model, batch) + 1e-6 * scale * batch[0][:, 0]  # an experiment passes it
        return Nothing.apply(losses, model[0].bias) if run.steps == 0 else losses

    model, data, scale = mlp(), table(10), nn.Parameter(torch.ones((), dtype=torch.float64))

    def optimizer(params, lr):
        return torch.optim.SGD([*params, scale], 0)

    run, _, _ = start(model, optimizer, data, loss, noise_multiplier=0, max_grad_norm=1e3, steps=4)
    for _ in run:
        assert_close(1e6 * scale.grad, data[:][0][:, 0].mean())
