"""Whole objects that each release pickled open through load_pickle, and go on training."""

import functools
import gzip
import io
import json
import pickle
import sys
from pathlib import Path

import private_support
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

import lsops
from lsops.privacy import PrivacyEngine, PrivacyReport, PrivateOptimizer, load_pickle

# Each run took three private steps on X and Y with a Conv2d and a Linear. "next_weights" are the
# release's own after one more step, without noise, on the first four rows. Never write them again.
FOLDER = Path(__file__).parents[1] / "fixtures"
RELEASES = "0.1.0", "0.2.0"
STORED = {
    f"{release} {name}": entry
    for release in RELEASES
    for name, entry in torch.load(
        io.BytesIO(gzip.decompress((FOLDER / f"objects-{release}.pt.gz").read_bytes()))
    ).items()
}
RUNS = [name for name, entry in STORED.items() if "epsilon" in entry]
X, Y = torch.arange(108.0).view(12, 1, 3, 3).sin(), torch.arange(12) % 2

pytestmark = pytest.mark.filterwarnings("ignore:poisson_sampling=False")


def opened(name):
    return load_pickle(io.BytesIO(STORED[name]["pickle"]))


def resumed(model, optimizer, loader, accountant="rdp", **options):
    settings = {**optimizer.privacy_settings, **options}
    engine = PrivacyEngine(accountant=accountant, secure_mode=settings.pop("secure_mode"))
    del settings["expected_batch_size"]
    clipping = "per_layer" if isinstance(settings["max_grad_norm"], list) else "flat"
    return engine, *engine.make_private(
        module=model, optimizer=optimizer, data_loader=loader, clipping=clipping, **settings
    )


def train(model, optimizer, criterion, batches):
    for x, y in batches:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()


def classes_in(value):
    """The modules of all the classes and functions that a pickle of it names."""
    found = set()

    class Lister(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Lister(io.BytesIO(pickle.dumps(value))).load()
    return found


@pytest.mark.parametrize("name", STORED)
def test_it_opens_without_opacus_and_nothing_private_is_left(name, monkeypatch):
    for module in ["opacus", *(module for module in sys.modules if module.startswith("opacus."))]:
        monkeypatch.setitem(sys.modules, module, None)
    left = [module for module in classes_in(opened(name)) if "privacy" in module]
    assert len(left) == name.endswith(("Classifier", "Result", "nested"))  # a result's own class


@pytest.mark.parametrize("name", RUNS)
def test_the_model_the_criterion_and_the_loader_are_plain(name):
    _, model, optimizer, criterion, loader = opened(name)
    fresh = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(8, 2))
    for ours, new in zip(model.modules(), fresh.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(new), vars(new).keys())
        assert not any(table for key, table in vars(ours).items() if "hook" in key)
    assert not any(map(vars, model.parameters()))
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert (type(optimizer), type(criterion)) == (lsops.optim.LSSGD, nn.CrossEntropyLoss)
    assert (type(loader), loader.collate_fn, loader.batch_size) == (DataLoader, default_collate, 4)
    assert torch.equal(torch.cat([x for x, _ in loader]).msort(), X.msort())


@pytest.mark.parametrize("name", RUNS)
def test_the_next_step_is_the_release_s(name):
    _, model, optimizer, criterion, loader = opened(name)
    in_order = DataLoader(loader.dataset, 4)
    options = {"noise_multiplier": 0.0, "poisson_sampling": False}
    _, model, optimizer, in_order = resumed(model, optimizer, in_order, **options)
    train(model, optimizer, criterion, [next(iter(in_order))])
    assert_close(parameters_to_vector(model.parameters()), STORED[name]["next_weights"])


@pytest.mark.parametrize("name", RUNS)
def test_the_budget_resumes_once_from_the_optimizer_and_the_account(name):
    account, model, optimizer, criterion, loader = opened(name)
    accountant = "rdp" if name.startswith("0.1") else "prv"
    engine, model, optimizer, loader = resumed(model, optimizer, loader, accountant)
    alone = PrivacyEngine(accountant=accountant, mechanism=account["mechanism"])
    alone.accountant.load_state_dict(account)
    for each in engine, alone:
        assert each.get_epsilon(1e-5) == pytest.approx(STORED[name]["epsilon"], rel=0.02)
    train(model, optimizer, criterion, loader)
    engine.accountant.load_state_dict(account)
    assert (engine.steps, list(engine.report(1e-5).doubts), account["elements"]) == (6, [], 28)


def test_a_seeded_run_does_not_draw_its_noise_or_its_batches_again():
    _, model, optimizer, _, loader = opened("0.2.0 hooks")
    saved = json.loads(optimizer.param_groups[0]["privacy_account"])
    assert (saved["batches"], saved["seeded"]) == (3, True)
    stream = lsops.NoiseStream(7)
    resumed(model, optimizer, loader, noise=stream)
    assert stream.state_dict()["position"] == saved["noise"]["cpu"]["position"] > 0


def test_objects_within_others_with_doubts_schedulers_and_a_hook_of_the_user_s():
    found = opened("0.2.0 nested")
    account, (model, optimizer) = found["run"].engine, found["run"].parts
    assert model is found["model"]
    assert list(model[2]._forward_pre_hooks.values()) == [slice]
    assert found["lr"].optimizer is found["sigma"].optimizer is optimizer
    assert found["noise"] == {"gamma": 0.9, "last_epoch": 0}
    assert isinstance(found["report"], PrivacyReport)
    assert found["accountant"] == account == opened("0.2.0 nested")["accountant"]
    in_optimizer = json.loads(optimizer.param_groups[0]["privacy_account"])
    assert in_optimizer["doubts"] == account["doubts"] == STORED["0.2.0 nested"]["doubts"] != []
    assert in_optimizer["runs"] == account["runs"]
    assert list(account["runs"].values()) == [[[2.0, 1 / 3, 4]], [[3.0, 0.5, 1]]]  # one by hand


def test_a_wrapped_model_within_another_saved_after_a_forward_pass():
    model = opened("0.2.0 submodule")
    assert type(model[0]) is nn.Sequential
    assert_close(model(X), STORED["0.2.0 submodule"]["outputs"])


@pytest.mark.parametrize("release", RELEASES)
def test_dplssgd(release):
    inner = opened(f"{release} DPLSSGD")
    (param,) = inner.param_groups[0]["params"]
    optimizer = PrivateOptimizer(inner, **inner.privacy_settings)
    param.grad_sample = torch.ones(2, 5)
    optimizer.step()
    assert_close(param.detach(), STORED[f"{release} DPLSSGD"]["next_weights"])


@pytest.mark.parametrize("release", RELEASES)
def test_results(release):
    predictions = opened(f"{release} LinearClassifier").predict(X.flatten(1))
    expected = STORED[f"{release} LinearClassifier"]["predictions"]
    assert torch.equal(torch.as_tensor(predictions), expected)
    assert repr(opened(f"{release} AuditResult")) == STORED[f"{release} AuditResult"]["repr"]


@pytest.mark.parametrize("name", ["0.2.0 hooks", "0.2.0 ghost"])
@pytest.mark.parametrize("length", [0, 3000])
def test_a_file_that_is_cut_off(name, length, tmp_path):
    (tmp_path / "run.pt").write_bytes(STORED[name]["pickle"][:length])
    with pytest.raises(ValueError, match="cut off, or is not a pickle"):
        load_pickle(tmp_path / "run.pt")


@pytest.mark.parametrize("name", RUNS)
def test_a_plain_load_names_load_pickle(name):
    data = STORED[name]["pickle"]
    is_torch_s = data.startswith((b"PK", pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)))
    load = functools.partial(torch.load, weights_only=False) if is_torch_s else pickle.load
    with pytest.raises(ImportError, match="load_pickle"):
        load(io.BytesIO(data))


def test_a_pickle_of_this_release_opens_too():
    run = private_support.setup()
    private_support.train(run, run.loader)
    engine, optimizer = load_pickle(io.BytesIO(pickle.dumps((run.engine, run.optimizer))))
    assert (engine.steps, type(optimizer)) == (5, type(run.optimizer))
