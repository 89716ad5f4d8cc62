"""The batched softmax trainer against the optimizers and the private runs that it stands in for."""

import statistics
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import lsops
from bench.studies import _private_softmax as private
from bench.studies._context import Context
from bench.studies._softmax import STRATEGY_I, STRATEGY_II, Ensemble, Member, Privacy
from examples.support import data, models
from examples.support.training import loss, train_private

# The last bound is above some examples' norms and below others'.
MEMBERS = [
    Member(0.0, 0.3, 1.0, 1.0),
    Member(1.0, 0.2, 0.5, 2.0),
    Member(1.0, 0.05, 0.0, 0.5),
    Member(30.0, 0.01, 0.1, 10.0),
]
BATCHES = [torch.arange(0, 12), torch.arange(5, 30), torch.arange(20, 31)]
BATCH_SIZE, STEPS = 2, 8


@pytest.fixture(params=[784, 3])
def task(request, device):
    """With three features a smoothed gradient wraps around the whole weight matrix."""
    split = data.load().train[:31].to(device)
    features = (
        split.images.flatten(1) if request.param == 784 else 8 * split.images[:, 0, 14, 12:15]
    )
    return features.double(), split.labels


def zero_model(features):
    model = torch.nn.Linear(features.shape[1], 10).to(features)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def seeded_run(model, optimizer, tensors, loss, **plan):
    """All of these draw the same batches and the same noise."""
    plan = lsops.privacy.Plan(delta=1e-5, batch_size=BATCH_SIZE, steps=STEPS, **plan)
    dataset, noise = TensorDataset(*tensors), lsops.NoiseStream(7)
    return lsops.privacy.PrivateRun(model, optimizer, dataset, loss, plan, noise=noise)


def released(model, inputs, **plan):
    """What each step of a run on the model's mean output releases, for each parameter."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    run = seeded_run(model, optimizer, [inputs], lambda at, batch: at(*batch), **plan)
    return [BATCH_SIZE * param.grad.flatten() for _ in run for param in model.parameters()]


def draws_of_the_runs(features, mechanism):
    """Their batches, and a stand-in for a stream that gives their noise."""
    marker = torch.nn.Linear(len(features), 1, bias=False)
    marks = released(marker, torch.eye(len(features)), noise_multiplier=0)
    # Noise this large leaves nothing of the gradients.
    loud = {"noise_multiplier": 2.0**60, "max_grad_norm": 2.0**-60, "mechanism": mechanism}
    noise = iter(released(zero_model(features), features, **loud))
    name = "normal" if mechanism == "gaussian" else "laplace"
    stream = SimpleNamespace(**{name: lambda size, dtype: next(noise)})
    return [mark.nonzero().flatten() for mark in marks], stream


def train_alone(features, labels, member, adam, batches, image_shape, **privacy):
    model = zero_model(features)
    kind = lsops.optim.LSAdam if adam else lsops.optim.LSSGD
    groups = model.parameters()
    if image_shape:
        images = {"shape": (10, *image_shape), "dim": (1, 2), "boundary": "reflect"}
        groups = [{"params": [model.weight], **images}, {"params": [model.bias], "sigma": 0}]
    optimizer = kind(groups, lr=member.lr, sigma=member.sigma)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    if privacy:
        privacy |= {"noise_multiplier": member.noise_multiplier, "max_grad_norm": member.bound}
        for _ in seeded_run(model, optimizer, (features, labels), loss, **privacy):
            scheduler.step()
        return model
    for rows in batches:
        optimizer.zero_grad()
        cross_entropy(model(features[rows]), labels[rows]).backward()
        optimizer.step()
        scheduler.step()
    return model


def check(task, adam, image_shape=None, **options):
    batches, privacy = BATCHES, None
    if options:
        batches, stream = draws_of_the_runs(task[0], options["mechanism"])
        assert {0, 1, 2} <= set(map(len, batches))
        privacy = Privacy(stream, BATCH_SIZE, **options)
    ensemble = Ensemble(*task, MEMBERS, privacy, adam, image_shape)
    for step, rows in enumerate(batches):
        ensemble.step(rows.to(task[0].device), 1 / (step + 1))
    found = zip(MEMBERS, *ensemble.parameters(), *ensemble.evaluate(*task), strict=True)
    for member, weight, bias, mean_loss, accuracy in found:
        model = train_alone(*task, member, adam, batches, image_shape, **options)
        torch.testing.assert_close(weight, model.weight, rtol=1e-6, atol=1e-8)
        torch.testing.assert_close(bias, model.bias, rtol=1e-6, atol=1e-8)
        logits = model(task[0]).detach()
        assert mean_loss == pytest.approx(cross_entropy(logits, task[1]).item())
        assert accuracy == pytest.approx(100 * (logits.argmax(1) == task[1]).double().mean().item())


@pytest.mark.parametrize("adam", [False, True])
def test_each_member_equals_its_own_optimizer(task, adam):
    check(task, adam)


@pytest.mark.parametrize(
    ("mechanism", "strategy", "adam"),
    [
        ("gaussian", STRATEGY_I, False),
        ("gaussian", STRATEGY_I, True),
        ("gaussian", STRATEGY_II, False),
        ("laplace", STRATEGY_I, False),
    ],
)
def test_each_member_equals_its_own_private_run(task, mechanism, strategy, adam):
    check(task, adam, mechanism=mechanism, strategy=strategy)


@pytest.mark.parametrize("task", [784], indirect=True)
def test_each_member_equals_its_own_private_run_over_the_image_axes(task):
    check(task, False, (28, 28), mechanism="gaussian", strategy=STRATEGY_I)


def test_strategy_ii_is_refused_where_its_norms_are_unknown(task):
    privacy = Privacy(lsops.NoiseStream(7), 16, strategy=STRATEGY_II)
    with pytest.raises(ValueError, match="flat rings only"):
        Ensemble(*task, MEMBERS, privacy, image_shape=(1, task[0].shape[1]))
    with pytest.raises(ValueError, match="no closed form"):
        Ensemble(*task, MEMBERS, Privacy(lsops.NoiseStream(7), 16, "laplace", STRATEGY_II))


def test_training_samples_and_adds_noise_as_the_run_accounts(tmp_path, monkeypatch):
    context = Context(data.load().head(2400, 10), tmp_path)
    plan = private.Plan(epochs=20, batch_size=300, examples=1001)  # four steps an epoch
    options = {"sigma": 0, "lr": 0.1, "epsilon": 3.0, "epochs": 20, "batch_size": 300}
    outcome = train_private(models.logistic(), plan.fit(context), **options)
    assert private.noise_multipliers(context, plan, [3.0]) == [outcome.noise_multiplier]

    sizes = []

    def step(self, rows, lr_factor):
        assert self._privacy.expected_batch_size == 250
        sizes.append(len(rows))

    monkeypatch.setattr(Ensemble, "step", step)
    private.train(context, plan=plan, members=MEMBERS, run="test")
    assert len(sizes) == 80
    assert statistics.fmean(sizes) == pytest.approx(1001 / 4, rel=0.02)
    assert statistics.stdev(sizes) == pytest.approx((1001 * 3 / 16) ** 0.5, rel=0.25)
