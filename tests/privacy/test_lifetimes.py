"""Memory and workers end with their last use, without a collection, which no GPU ever starts."""

import gc
import multiprocessing
import subprocess
import sys
import weakref

import pytest
from run_support import Apply, as_a_whole, classify, mlp, start

pytestmark = pytest.mark.filterwarnings("ignore:units are worked one at a time")


@pytest.fixture(autouse=True)
def _without_collections():
    list(start(steps=1)[0])  # the frames of a first import stay in cycles
    gc.disable()
    yield
    gc.enable()


def by_the_largest(model, batch):
    losses = classify(model, batch)
    return losses / losses.max().item()


def on_one_row(model, batch):
    losses = classify(model, batch)
    return losses.reshape(1)


LOSSES = [classify, as_a_whole, by_the_largest, on_one_row]


@pytest.mark.parametrize("loss", LOSSES)
def test_no_activation_outlasts_its_step(loss):
    made = []
    model = mlp(Apply(lambda x: made.append(weakref.ref(x.untyped_storage())) or x))
    for _ in start(model, loss=loss)[0]:
        assert not any(each() is not None for each in made)
    assert made


@pytest.mark.parametrize("loss", LOSSES)
def test_a_run_that_is_dropped_frees_its_model(loss):
    run, model, optimizer = start(loss=loss)
    list(run)
    weight = weakref.ref(model[0].weight.untyped_storage())
    del run, model, optimizer
    assert weight() is None


@pytest.mark.parametrize("loss", LOSSES[:2])
def test_the_same_workers_serve_both_routes_and_end_with_the_loop(loss):
    before = set(multiprocessing.active_children())
    run, _, _ = start(loss=loss, options={"num_workers": 2, "part_size": 4})
    started = {worker for _ in run for worker in multiprocessing.active_children()} - before
    assert len(started) == 2
    assert not any(worker.is_alive() for worker in started)


STOPPED_WITHIN_A_STEP = """
import torch, lsops
model, data = torch.nn.Linear(5, 2), torch.utils.data.DataLoader(torch.randn(40, 5), 20)
model, optimizer, loader = lsops.privacy.PrivacyEngine().make_private(
    module=model, optimizer=torch.optim.SGD(model.parameters()), data_loader=data,
    noise_multiplier=1.0, max_grad_norm=1.0,
)
batches = iter(loader)
loss = model(next(batches)).mean()
"""


@pytest.mark.slow
def test_a_script_that_stops_within_a_step_ends_quietly():
    command = [sys.executable, "-c", STOPPED_WITHIN_A_STEP]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
