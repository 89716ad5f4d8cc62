"""Whole objects that release 0.1.0 pickled still open, and go on training."""

import gzip
import io
from pathlib import Path

import pytest
import torch
from counting import doubts
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

# Each run took three private steps on X and Y with a Conv2d and a Linear. "next_weights" are the
# release's own after one more step, without noise, on the first four rows. Never write it again.
FILE = Path(__file__).parents[1] / "fixtures" / "objects-0.1.0.pt.gz"
STORED = torch.load(io.BytesIO(gzip.decompress(FILE.read_bytes())))
RUNS = [name for name, entry in STORED.items() if "epsilon" in entry]
X, Y = torch.arange(108.0).view(12, 1, 3, 3).sin(), torch.arange(12) % 2


def unpickled(name):
    return torch.load(io.BytesIO(STORED[name]["pickle"]), weights_only=False)


def train(model, optimizer, criterion, batches):
    for x, y in batches:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:from here on")
@pytest.mark.parametrize("name", RUNS)
def test_the_next_step_is_the_release_s(name):
    engine, model, optimizer, criterion, _ = unpickled(name)
    assert engine.get_epsilon(1e-5) == pytest.approx(STORED[name]["epsilon"], rel=0.02)
    optimizer.noise_multiplier = 0.0
    train(model, optimizer, criterion, [(X[:4], Y[:4])])
    assert_close(parameters_to_vector(model.parameters()), STORED[name]["next_weights"])


@pytest.mark.parametrize("name", RUNS)
def test_its_loader_goes_on_without_a_doubt_and_the_run_can_be_saved(name, tmp_path):
    engine, model, optimizer, criterion, loader = unpickled(name)
    for _ in range(2):
        train(model, optimizer, criterion, loader)
    engine.save_checkpoint(path=tmp_path / "run.pt", module=model, optimizer=optimizer)
    later, model, optimizer, *_ = unpickled(name)
    later.load_checkpoint(path=tmp_path / "run.pt", module=model, optimizer=optimizer)
    assert (engine.steps, later.steps, doubts(later)) == (9, 9, [])
    assert later.get_epsilon(1e-5) == engine.get_epsilon(1e-5)


def test_dplssgd():
    optimizer = unpickled("DPLSSGD")
    optimizer.params[0].grad_sample = torch.ones(2, 5)
    optimizer.step()
    assert_close(optimizer.params[0].detach(), STORED["DPLSSGD"]["next_weights"])


def test_results():
    predictions = unpickled("LinearClassifier").predict(X.flatten(1))
    assert torch.equal(torch.as_tensor(predictions), STORED["LinearClassifier"]["predictions"])
    assert repr(unpickled("AuditResult")) == STORED["AuditResult"]["repr"]
