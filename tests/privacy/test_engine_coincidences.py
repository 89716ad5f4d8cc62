"""In a long run, a sound loop's numbers come to equal a size, a count or a value that it logs."""

import itertools
import math
import types

import pytest
import torch
from run_support import Apply
from test_engine_scripts import Tokens, check_exact, check_refused, each, mlp, padded, start, table
from torch import nn
from torch.nn import functional as F

import lsops
from lsops.privacy import sequence_cross_entropy

ARGS = types.SimpleNamespace(small=0.05, weights=(0.5, 0.25, 0.2))
STD = 0.30815


def train(loss, model, data, batch, steps, collate=None, seed=0):
    noise = lsops.NoiseStream(seed)
    engine, model, optimizer, loader = start(model, data, collate, batch=batch, noise=noise)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in enumerate(itertools.islice(batches, steps), 1):
        loss(model, batch, step).backward()
        optimizer.step()
    assert (engine.steps, engine.report(1e-5).doubts) == (steps, ())


def a_literal_and_an_accuracy(model, batch, step):
    out = model(batch[0])
    ARGS.log = (out.argmax(1) == batch[1]).float().mean().item()
    return (2 / 3) * F.cross_entropy(out, batch[1]) + (1 / 3) * out.square().mean()


def a_schedule_and_a_count(model, batch, step):
    out = model(batch[0])
    ARGS.log = (out.argmax(1) == batch[1]).sum().item()
    weight = (step % 6 + 1) / 6 if step > 3 else math.pi / 7
    return F.cross_entropy(out, batch[1]) + weight * out.square().mean()


def weights_and_the_size(model, batch, step):
    out = model(batch[0].view(len(batch[0]), -1))
    terms = F.cross_entropy(out, batch[1]), out.abs().mean(), out.square().mean()
    return sum(weight * term for weight, term in zip(ARGS.weights, terms, strict=True))


def a_global_constant_after_a_log(model, batch, step):
    ARGS.log = batch[1].tolist()
    return F.cross_entropy(model(batch[0] / STD), batch[1])


@pytest.mark.parametrize(
    "loss",
    [
        a_literal_and_an_accuracy,
        a_schedule_and_a_count,
        weights_and_the_size,
        a_global_constant_after_a_log,
    ],
)
def test_a_number_that_fits_a_batch_by_chance(loss):
    train(loss, mlp(), table(120), batch=4, steps=100)


def test_a_setting_that_fits_the_first_batch():
    def loss(model, batch, step):
        out = model(batch[0].view(len(batch[0]), -1))
        return F.cross_entropy(out, batch[1]) + ARGS.small * out.square().mean()

    train(loss, mlp(), table(20), batch=20, steps=2)


def test_a_mask_and_positions_as_long_as_the_first_batch():
    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.places, self.attend = nn.Embedding(6, 4), nn.MultiheadAttention(4, 2)

        def forward(self, x, mask, places):
            h = (x + self.places(places)).transpose(0, 1)
            return self.attend(h, h, h, attn_mask=mask)[0].transpose(0, 1)

    def loss(model, x):
        mask = nn.Transformer.generate_square_subsequent_mask(6, dtype=torch.float64)
        return model(x, mask, torch.arange(6)).square().mean()

    check_exact(loss, lambda: Causal().double(), lambda: list(torch.randn(6, 6, 4).double()))


def test_a_state_for_as_many_layers_as_the_first_batch_has_rows():
    def loss(model, x):
        return model(x, torch.zeros(2, len(x), 3).double())[0].square().mean()

    gru = nn.GRU(4, 3, 2, batch_first=True).double()
    check_exact(loss, lambda: gru, lambda: list(torch.randn(2, 5, 4).double()))


def test_a_shifted_target_that_is_as_long_as_the_source():
    class Translator(Tokens):
        def forward(self, source, target):
            return super().forward(target) + (source > 0).sum(1)[:, None, None]

    def loss(model, batch):
        source, target = batch
        return sequence_cross_entropy(model(source, target[:, :-1]), target[:, 1:], ignore_index=0)

    def data():
        return [[torch.randint(1, 9, (n,)) for n in pair] for pair in ((3, 7), (8, 9), (7, 6))]

    check_exact(loss, Translator, data, lambda rows: [*map(padded, zip(*rows, strict=True))])


@pytest.mark.parametrize("features", [7, 8, 9])
def test_padding_is_tested_beside_features_of_about_its_length(features):
    def pooled():
        return nn.Sequential(Apply(lambda x: x.mean(1)), nn.Linear(features, 3)).double()

    data = [torch.randn(length, features).double() for length in (3, 8, 8)]
    check_refused("longest example", lambda m, x: m(x).mean(), pooled, lambda: data, padded)


def test_a_field_is_tested_when_it_is_first_padded():
    def loss(model, batch):
        return model(batch[1]).square().mean()  # over the padding too

    data = [[torch.randint(1, 9, (n,)) for n in pair] for pair in ((3, 5), (20, 5), (20, 5))]
    _, model, optimizer, loader = start(
        Tokens(), data, lambda rows: [*map(padded, zip(*rows, strict=True))]
    )
    loss(model, next(iter(loader))).backward()
    optimizer.step()
    data[0][1] = data[0][1][:2]
    with pytest.raises(ValueError, match="padded"):
        loss(model, next(iter(loader))).backward()


def test_a_collator_that_sorts_and_masks():
    def collate(rows):
        ids = padded(sorted(rows, key=len, reverse=True))
        is_masked = (torch.rand(ids.shape) < 0.15) & (ids > 0)
        return ids.masked_fill(is_masked, 1), ids.masked_fill(~is_masked, -100)

    def loss(model, batch, step):
        return sequence_cross_entropy(model(batch[0]), batch[1])

    data = [torch.randint(2, 9, (length,)) for length in (40, 41, 42, 42)]
    for seed in range(10):
        train(loss, Tokens(), data, batch=4, steps=1, collate=collate, seed=seed)


def masked_errors(model, x):
    is_own = x.any(2)
    return ((model(x) - x).square().mean(-1) * is_own).sum(1) / is_own.sum(1)


def a_mean_over_the_features(model, x, step):
    return masked_errors(model, x).mean()


def a_warm_up(model, x, step):
    ARGS.log = x.shape
    weight = 1 / (12 + step % 9) if step > 3 else 1 / 50
    return masked_errors(model, x).mean() * weight


def a_weight(model, x, step):
    ARGS.log = x.shape
    return masked_errors(model, x).mean() * ARGS.small


@pytest.mark.parametrize("loss", [a_mean_over_the_features, a_warm_up, a_weight])
def test_a_number_that_fits_the_padded_length_by_chance(loss):
    data = [torch.randn(12 + index % 9, 16).double() for index in range(90)]
    train(loss, nn.Linear(16, 16).double(), data, batch=3, steps=100, collate=padded)


def scaled(loss, factor):
    return loss * factor


def test_a_length_from_another_function_is_still_refused():
    def loss(model, x):
        return scaled(masked_errors(model, x).mean(), 1 / x.size(1))

    data = [torch.randn(length, 16).double() for length in (13, 17, 23)]
    check_refused("is padded", loss, nn.Linear(16, 16).double, lambda: data, padded)


def test_a_statistic_in_a_global_is_still_refused():
    def measure(losses):
        global spread
        spread = losses.std().item() + 1e-6

    def loss(model, batch):
        measure(losses := each(model(batch[0]), batch[1]))
        return (losses / spread).mean()

    check_refused("out of torch", loss)


def test_a_weight_that_follows_the_loss_after_a_warm_up():
    def adapt(loss, step):  # only its value shows where this weight comes from
        value = loss.item()
        vars(ARGS).update(weight=1 / value if step > 2 else step / 7)

    def loss(model, batch, step):
        adapt(loss := F.cross_entropy(model(batch[0]), batch[1]), step)
        return loss * ARGS.weight

    with pytest.raises(ValueError, match="was read"):
        train(loss, mlp(), table(120), batch=30, steps=7)


def test_a_constant_that_is_made_between_a_look_at_the_data_and_the_loop():
    engine, model, optimizer, loader = start(mlp(), table(12))
    next(iter(loader))[0].numpy()
    weights = torch.rand(3).double()
    for x, y in loader:
        ARGS.log = y.tolist()
        (each(model(x), y) * weights[y]).mean().backward()
        optimizer.step()
    assert engine.steps == 1
