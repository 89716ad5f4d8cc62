"""A private optimizer as a torch optimizer: hooks, schedulers, copies, and bad input."""

import copy
import math
import pickle
import re
import warnings

import pytest
import torch
from opacus.accountants import RDPAccountant
from private_support import (
    STRATEGIES,
    flat,
    give,
    parameters,
    private,
    random_samples,
    setup,
    steps_counted,
    train,
    weights,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdam, SigmaScheduler
from lsops.privacy import DPLSSGD

INNER = [LSSGD, LSAdam, torch.optim.SGD]


def step(optimizer):
    optimizer.zero_grad()
    give(optimizer.params, [torch.ones(1, *param.shape) for param in optimizer.params])
    optimizer.step()


@pytest.mark.parametrize("inner", INNER)
def test_step_hooks_run_once_and_in_order(inner):
    inner = inner(parameters((3,)))
    optimizer, calls = private(inner), []
    step(optimizer)
    optimizer.register_step_pre_hook(lambda *_: calls.append("outer before"))
    optimizer.attach_step_hook(lambda _: calls.append("first"))
    optimizer.attach_step_hook(lambda _: calls.append("second"))
    inner.register_step_pre_hook(lambda *_: calls.append("inner before"))
    inner.register_step_post_hook(lambda *_: calls.append("inner after"))
    optimizer.register_step_post_hook(lambda *_: calls.append("outer after"))
    step(optimizer)
    assert calls == [
        "outer before",
        "first",
        "second",
        "inner before",
        "inner after",
        "outer after",
    ]


def test_global_hooks_the_profiler_and_a_patched_inner_step_see_the_step():
    inner = LSSGD(parameters((3,)))
    optimizer, seen = private(inner), []
    with register_optimizer_step_post_hook(lambda stepped, *_: seen.append(stepped)):
        step(optimizer)
    assert seen == [inner, optimizer]
    with torch.autograd.profiler.profile() as profile:
        step(optimizer)
    names = {event.name for event in profile.function_events}
    assert {"Optimizer.step#PrivateOptimizer.step", "Optimizer.step#LSSGD.step"} <= names
    inner.step = lambda: seen.append("patched")
    step(optimizer)
    assert seen[-1] == "patched"


@pytest.mark.parametrize("target", ["outer", "inner"])
@pytest.mark.parametrize("inner", INNER)
def test_lr_schedulers_work_without_warning(inner, target):
    params = parameters((1,))
    inner = inner(params, lr=1.0)
    optimizer = private(inner, max_grad_norm=10.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer if target == "outer" else inner, 1, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            step(optimizer)
            scheduler.step()
        twin = copy.deepcopy(optimizer)
        step(twin)
    assert params[0].item() == pytest.approx(-1.75)
    assert twin.params[0].item() == pytest.approx(-1.875)


def test_a_sigma_scheduler_reaches_the_inner_optimizer():
    optimizer = private(LSSGD(parameters((3,))))
    SigmaScheduler(optimizer, lambda k: 4.0 + k).step()
    assert optimizer.original_optimizer.param_groups[0]["sigma"] == 5


def test_a_closure_runs_once_with_gradients_and_its_loss_is_returned():
    params = parameters((3,))
    calls = []

    def closure():
        calls.append(torch.is_grad_enabled())
        give(params, random_samples(params))
        return 7.0

    with torch.no_grad():
        assert private(LSSGD(params)).step(closure) == 7.0
    assert calls == [True]
    assert params[0].all()


def test_state_dict_hooks_run():
    optimizer, calls = private(LSSGD(parameters((3,)))), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, state: {**state, "note": "saved"})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: calls.append(state["note"]))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["saving", "saved", "loaded"]


def test_a_stepped_parameter_fails_a_pending_backward():
    (param,) = params = parameters((3,))
    loss = (param * param).sum()
    step(private(LSSGD(params)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_hook_does_not_displace_the_accountant():
    run, calls = setup(), []
    run.optimizer.attach_step_hook(calls.append)
    train(run, run.loader)
    assert (steps_counted(run), len(calls)) == (5, 5)


@pytest.mark.filterwarnings("ignore:.*epsilon does not hold")
def test_a_copy_spends_the_same_budget():
    run = setup(grad_sample_mode="no_op")
    step(copy.deepcopy(run.optimizer))
    assert steps_counted(run) == 1
    optimizer, engine = copy.deepcopy((run.optimizer, run.engine))
    step(optimizer)
    assert engine.accountant.history == run.engine.accountant.history == [(1.0, 0.2, 2)]


@pytest.mark.parametrize("options", [{}, {"poisson_sampling": False, "wrap_model": False}])
@pytest.mark.filterwarnings("ignore:poisson_sampling")
def test_a_pickle_names_public_classes_only(options):
    run = setup(**options)
    train(run, run.loader)
    data = pickle.dumps(
        (run.engine, run.hooks, run.model, run.optimizer, run.loader, run.engine.report(1e-5))
    )
    assert not re.search(rb"lsops\.(privacy\._|_torch)", data)
    engine, _, model, optimizer, loader, _ = pickle.loads(data)
    assert engine.report(1e-5) == run.engine.report(1e-5)
    resumed = setup(engine, model, lambda _: optimizer, loader)
    assert torch.equal(weights(resumed), weights(run))
    train(resumed, resumed.loader)
    assert (engine.steps, engine.report(1e-5).doubts) == (10, ())


def test_a_pickle_of_an_optimizer_without_an_engine_goes_on():
    optimizer = private(LSSGD(parameters((3,))), noise_multiplier=1.0, noise=NoiseStream(0))
    step(optimizer)
    twin = pickle.loads(pickle.dumps(optimizer))
    for each in optimizer, twin:
        step(each)
    assert torch.equal(*(flat(each.params) for each in (optimizer, twin)))


def test_opacus_s_accountant_counts_gaussian_steps_only():
    accountant = RDPAccountant()
    optimizer = private(LSSGD(parameters((3,))), noise_multiplier=2.0)
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(0.1))
    step(optimizer)
    assert accountant.history == [(2.0, 0.1, 1)]
    laplace = private(LSSGD(parameters((3,))), mechanism="laplace")
    with pytest.raises(ValueError, match="Gaussian accountant cannot count Laplace"):
        laplace.attach_step_hook(accountant.get_optimizer_hook_fn(0.1))


def test_only_an_unaccounted_step_can_be_captured(monkeypatch):
    run, plain, hooked = setup(), *(private(LSSGD(parameters((3,)))) for _ in range(2))
    hooked.attach_step_hook(print)
    before = weights(run)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    step(plain)
    for optimizer in run.optimizer, hooked:
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            step(optimizer)
    assert torch.equal(weights(run), before)
    assert steps_counted(run) == 0


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_is_refused(device, unscale):
    (param,) = params = parameters((3,), device=device)
    optimizer, scaler = private(LSSGD(params)), torch.amp.GradScaler(device)
    scaler.scale(param.sum()).backward()
    give(params, [param.grad[None].clone()])
    if unscale:
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    assert not param.any()
    torch.amp.GradScaler(device, enabled=False).step(optimizer)
    assert param.all()


@pytest.mark.parametrize("value", [-1.0, math.nan, math.inf, 0.0])
@pytest.mark.parametrize(
    "name", ["noise_multiplier", "max_grad_norm", "expected_batch_size", "lr", "sigma"]
)
def test_bad_numbers_are_named(name, value):
    options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": 1}
    if value == 0 and name not in ("max_grad_norm", "expected_batch_size"):
        value = -1e-300
    message = rf"{name} must be finite and .* 0, got {value!r}"
    with pytest.raises(ValueError, match=message):
        DPLSSGD(parameters((3,)), **{**options, name: value})

    params, stream = parameters((3,)), NoiseStream(0)
    optimizer = DPLSSGD(params, **options, noise=stream)

    def change_and_step():
        if name in options:
            setattr(optimizer, name, value)
        else:
            optimizer.param_groups[0][name] = value
        step(optimizer)

    with pytest.raises(ValueError, match=message):
        change_and_step()
    assert (params[0].any(), stream.state_dict()["position"]) == (False, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mechanism": "normal"}, ValueError, "mechanism must be one of"),
        ({"strategy": "II"}, ValueError, "strategy must be one of"),
        ({"strategy": "smooth_then_noise"}, ValueError, "needs LSSGD or LSAdam, got SGD"),
        ({"loss_reduction": "none"}, ValueError, "loss_reduction must be one of"),
        ({"expected_batch_size": None}, ValueError, "needs an expected_batch_size"),
        ({"max_grad_norm": [1.0]}, ValueError, "each of the 2 trainable parameters, got 1"),
        ({"max_grad_norm": [1.0, 0.0]}, ValueError, "max_grad_norm must be finite"),
        ({"noise": torch.Generator()}, TypeError, "noise must be a NoiseStream"),
        ({"generator": torch.Generator()}, TypeError, "generator"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        private(torch.optim.SGD(parameters((3,), (3,))), **options)


def test_bad_inner_optimizers():
    params = parameters((3,))
    for inner, message in (
        (params, "must be a torch.optim.Optimizer"),
        (private(LSSGD(params)), "private already"),
        (torch.optim.LBFGS(params), "LBFGS"),
        (LSSGD(parameters((3,), dtype=torch.complex64)), "complex64"),
    ):
        with pytest.raises(TypeError, match=message):
            private(inner)
    with pytest.raises(ValueError, match="one device"):
        private(LSSGD(params + parameters((3,), device="meta")))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([None, None], "no parameter has a grad_sample.*make_private.*torch.func"),
        ([torch.ones(2, 3), torch.ones(5, 4)], "batch"),
        ([torch.ones(2, 3), torch.ones(2, 5)], "shape"),
        ([torch.ones(2, 3), torch.ones(2, 2, 2)], "shape"),
        ([torch.ones(()), torch.ones(2, 4)], "shape|batch"),
        ([torch.ones(2, 3), torch.ones(2, 4).to_sparse()], "sparse"),
        ([torch.ones(2, 3), torch.ones(2, 4, device="meta")], "device"),
        ([torch.ones(2, 3), torch.ones(2, 4, dtype=torch.int64)], "int64|float32"),
        ([torch.ones(2, 3), torch.ones(2, 4).numpy()], "must be a tensor"),
        ([[torch.ones(2, 3)] * 2, torch.ones(2, 4)], "different numbers of accumulated batches"),
        ([[torch.ones(2, 3)] * 2, [torch.ones(2, 4), torch.ones(1, 4)]], "batch size"),
    ],
)
def test_bad_gradients_change_nothing(samples, message, strategy):
    params, stream, calls = parameters((3,), (4,)), NoiseStream(0), []
    optimizer = private(LSSGD(params), noise_multiplier=1.0, noise=stream, strategy=strategy)
    optimizer.attach_step_hook(calls.append)
    params[0].grad_sample, params[1].grad_sample = copy.deepcopy(samples)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert (flat(params).any(), stream.state_dict()["position"], calls) == (False, 0, [])
    step(optimizer)
    assert flat(params).all()


@pytest.mark.parametrize("skip", [False, True])
def test_gradients_are_used_once(skip):
    params = parameters((3,))
    optimizer = private(LSSGD(params))
    optimizer.signal_skip_step(skip)
    step(optimizer)
    before = flat(params)
    with pytest.raises(ValueError, match="already used"):
        optimizer.step()
    assert torch.equal(flat(params), before)


def test_noise_that_would_overflow_is_refused():
    with pytest.raises(ValueError, match=r"noise_multiplier \* max_grad_norm must be at most"):
        step(private(LSSGD(parameters((3,))), noise_multiplier=1e20, max_grad_norm=1e20))
