"""The optimizers against their torch.optim twins, fed with the reference's smoothed gradients."""

import copy
import functools
import io
import itertools

import pytest
import torch
from torch.testing import assert_close

import lsops
import reference
from lsops.optim import LSSGD, LSAdam, LSAdamW, SigmaScheduler

TWINS = {LSSGD: torch.optim.SGD, LSAdam: torch.optim.Adam, LSAdamW: torch.optim.AdamW}
SHAPES = [(4, 3, 2, 5), (), (9000,), (2,)]
RULES = [
    (LSSGD, {}),
    (LSSGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    (LSSGD, {"momentum": 0.5, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    (LSAdam, {}),
    (LSAdam, {"betas": (0.8, 0.9), "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    (LSAdam, {"fused": True}),
    (LSAdamW, {}),
    (LSAdamW, {"weight_decay": 0.3, "amsgrad": True, "eps": 0.1}),
]
each = pytest.mark.parametrize("optimizer_class", TWINS)


def parameters(device="cpu", dtype=torch.float64, shapes=SHAPES):
    return [torch.nn.Parameter(torch.randn(shape, device=device).to(dtype)) for shape in shapes]


def give_gradients(params, twins=(), sigma=1, order=1, skip=None):
    for index, param in enumerate(params):
        param.grad = None if index == skip else torch.randn_like(param)
    for param, twin in zip(params, twins, strict=False):
        smooth = param.grad is not None and reference.smoothed(param.grad, sigma, order)
        twin.grad = None if param.grad is None else smooth.to(twin.dtype)


@pytest.mark.parametrize(("sigma", "order"), [(0, 1), (1.5, 1), (3, 4)])
@pytest.mark.parametrize(("optimizer_class", "rule"), RULES)
def test_equals_its_twin_on_smoothed_gradients(device, optimizer_class, rule, sigma, order):
    twins = copy.deepcopy(params := parameters(device))
    ours = optimizer_class(params, lr=0.1, sigma=sigma, order=order, **rule)
    theirs = TWINS[optimizer_class](twins, lr=0.1, **rule)
    for step in range(4):
        give_gradients(params, twins, sigma, order, skip={0: 1, 2: 2}.get(step))
        grads = [(p.grad, p.grad.clone()) for p in params if p.grad is not None]
        ours.step()
        theirs.step()
        now = [p.grad for p in params if p.grad is not None]
        assert all(
            g is old and torch.equal(g, kept) for g, (old, kept) in zip(now, grads, strict=True)
        )
    assert_close(params, twins, rtol=0, atol=1e-10)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=1e-10)


def combinations(**choices):
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


SHARED = {"weight_decay": (0, 0.1), "maximize": (False, True)}
SGD_OPTIONS = [
    *combinations(momentum=(0, 0.9), dampening=(0, 0.3), **SHARED),
    *combinations(momentum=(0.9,), nesterov=(True,), **SHARED),
]
ADAM_OPTIONS = [
    *combinations(amsgrad=(False, True), **SHARED),
    {"betas": (0.0, 0.0), "eps": 0.5},
    {"betas": tuple(torch.tensor([0.5, 0.75], dtype=torch.float64))},
    {"foreach": True},
    {"fused": True, "amsgrad": True},
]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        *((LSSGD, options) for options in SGD_OPTIONS),
        *itertools.product((LSAdam, LSAdamW), ADAM_OPTIONS),
        (LSAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_at_sigma_0_a_hundred_steps_equal_the_twins(device, optimizer_class, options, dtype, limit):
    twins = copy.deepcopy(params := parameters(device, dtype, [(4, 3, 2, 5), (), (70,)]))
    ours = optimizer_class(params, lr=0.01, sigma=0, **options)
    # On a GPU, torch's default takes no tensors for betas.
    single = {"foreach": False} if "betas" in options else {}
    theirs = TWINS[optimizer_class](twins, lr=0.01, **options, **single)
    for step in range(100):
        give_gradients(params, skip=step % 7)
        for param, twin in zip(params, twins, strict=True):
            twin.grad = param.grad
        ours.step()
        theirs.step()
    assert_close(params, twins, rtol=0, atol=limit)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=limit)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("optimizer_class", [LSAdam, LSAdamW])
def test_half_precision_adam_rounds_as_torchs_fused_one(device, optimizer_class, dtype):
    twins = copy.deepcopy(params := parameters(device, dtype, [(500,)]))
    ours = optimizer_class(params, lr=0.1, sigma=0)
    theirs = TWINS[optimizer_class](twins, lr=0.1, fused=True)
    for _ in range(3):
        params[0].grad = twins[0].grad = 1 + torch.rand_like(params[0])
        ours.step()
        theirs.step()
    assert_close(params, twins)
    # Ours counts its steps on the CPU, and torch's fused one on the parameters' device.
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False)


@pytest.mark.parametrize(("optimizer_class", "rule"), [RULES[1], RULES[4], RULES[5], RULES[7]])
def test_a_run_can_pass_to_the_twin_and_back(device, optimizer_class, rule):
    twins = copy.deepcopy(params := parameters(device))
    unbroken, state = TWINS[optimizer_class](twins, lr=0.1, **rule), None
    for is_ours in (True, False, True):
        build = functools.partial(optimizer_class, sigma=0) if is_ours else TWINS[optimizer_class]
        optimizer = build(params, lr=0.1, **rule)
        if state is not None:
            optimizer.load_state_dict(state)
        give_gradients(params, twins, sigma=0)
        optimizer.step()
        unbroken.step()
        state = optimizer.state_dict()
    assert_close(params, twins, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("optimizer_class", "rule"), [RULES[1], RULES[4]])
def test_state_follows_its_parameter_to_channels_last(device, optimizer_class, rule):
    twins = copy.deepcopy(params := parameters(device, shapes=SHAPES[:1]))
    ours, theirs = optimizer_class(params, 0.1, **rule), TWINS[optimizer_class](twins, 0.1, **rule)
    for layout in (torch.contiguous_format, torch.channels_last):
        params[0].data = params[0].data.contiguous(memory_format=layout)
        give_gradients(params, twins)
        ours.step()
        theirs.step()
    assert_close(params, twins)
    assert {x.stride() for x in ours.state[params[0]].values() if x.ndim} == {params[0].stride()}


def test_adam_steps_parameters_that_share_memory_as_torch_does():
    def stepped(build):
        memory = torch.ones(5)
        params = [torch.nn.Parameter(memory), torch.nn.Parameter(memory)]
        for param in params:
            param.grad = torch.ones(5)
        build(params, lr=0.25).step()
        return memory

    assert_close(stepped(LSAdam), stepped(torch.optim.Adam))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("name", "value"), [("betas", (0.9, 1.0)), ("eps", -1.0)])
def test_adams_bad_values_are_refused_before_any_group_moves(name, value, fused):
    give_gradients(params := parameters())
    before = copy.deepcopy(params)
    optimizer = LSAdamW([{"params": params[:2]}, {"params": params[2:]}], fused=fused)
    optimizer.param_groups[1][name] = value
    with pytest.raises(ValueError, match=f"{name} must be"):
        optimizer.step()
    assert all(map(torch.equal, params, before))
    assert not optimizer.state


@each
def test_one_ring_for_a_group(device, optimizer_class):
    params = parameters(device)
    joined = torch.nn.Parameter(torch.cat([p.detach().reshape(-1) for p in params]))
    give_gradients(params)
    joined.grad = reference.smoothed(torch.cat([p.grad.reshape(-1) for p in params]), 2)
    optimizer_class(params, lr=0.1, sigma=2, layerwise=False).step()
    TWINS[optimizer_class]([joined], lr=0.1).step()
    assert_close(torch.cat([p.reshape(-1) for p in params]), joined, rtol=0, atol=1e-10)


def test_each_group_gets_its_current_values(device):
    groups = [parameters(device, dtype) for dtype in (torch.float32, torch.float64)]
    groups[0] += parameters(device, torch.bfloat16, [(50,)])
    optimizer = LSSGD([{"params": groups[0]}], lr=0.5)
    optimizer.add_param_group({"params": groups[1], "order": 2, "lr": torch.tensor(0.25)})
    for sigmas in [(1, 2), (torch.tensor(7.0), 0)]:
        expected = []
        for group, sigma in zip(optimizer.param_groups, sigmas, strict=True):
            group["sigma"] = sigma
            give_gradients(group["params"])
            for p in group["params"]:
                smooth = reference.smoothed(p.grad, float(sigma), group["order"])
                expected.append((p.detach() - group["lr"] * smooth).to(p.dtype))
        optimizer.step()
        assert_close([p.detach() for p in groups[0] + groups[1]], expected)


@pytest.mark.parametrize(("optimizer_class", "rule"), [RULES[1], RULES[3]])
def test_channels_last_is_smoothed_in_logical_order(device, optimizer_class, rule):
    (twin,) = parameters(device, shapes=SHAPES[:1])
    param = torch.nn.Parameter(twin.detach().clone(memory_format=torch.channels_last))
    ours, theirs = (
        optimizer_class([param], 0.1, **rule),
        TWINS[optimizer_class]([twin], 0.1, **rule),
    )
    for _ in range(2):
        param.grad = torch.randn(5, 2, 3, 4, dtype=param.dtype, device=device).permute(3, 2, 1, 0)
        twin.grad = reference.smoothed(param.grad, 1)
        ours.step()
        theirs.step()
    assert param.is_contiguous(memory_format=torch.channels_last)
    assert_close(param, twin)


def test_smooth_grad(device):
    twins = copy.deepcopy(params := parameters(device))
    params[0].data = params[0].data.to(memory_format=torch.channels_last)
    give_gradients(params, twins, sigma=2, order=3, skip=1)
    params[0].grad = params[0].grad[:1].expand_as(params[0])
    twins[0].grad = reference.smoothed(params[0].grad, 2, 3)
    lsops.smooth_grad_(iter([*params[:-1], params[2]]), 2, order=3)
    lsops.smooth_grad_(params[-1], 2, order=3)
    assert_close([p.grad for p in params], [p.grad for p in twins], rtol=0, atol=1e-13)


@each
@pytest.mark.filterwarnings("error")
def test_closure_hooks_and_lr_scheduler(optimizer_class):
    TWINS[optimizer_class](parameters())  # makes torch wrap the twin's step with the hooks too
    (param,) = parameters(shapes=[(5,)])
    optimizer, events = optimizer_class([param], lr=1.0, weight_decay=0), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        events.append("closure")
        param.sum().backward()
        return 42

    start = param.detach().clone()
    with torch.no_grad():
        assert optimizer.step(closure) == 42
    scheduler.step()
    optimizer.zero_grad()
    optimizer.step(closure)
    assert events == ["before", "closure", "after"] * 2
    assert_close(param.detach(), start - 1.5)


@pytest.mark.parametrize(("optimizer_class", "rule"), [RULES[2], RULES[4]])
def test_saved_and_copied_optimizers_go_on_alike(optimizer_class, rule):
    params = parameters()
    optimizer = optimizer_class(params, 0.1, sigma=3, order=2, **rule)
    give_gradients(params)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded = optimizer_class(copy.deepcopy(params))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    others = [loaded, copy.deepcopy(optimizer)]
    optimizer.step()
    for other in others:
        for param, twin in zip(params, twins := other.param_groups[0]["params"], strict=True):
            twin.grad = param.grad
        other.step()
        assert all(map(torch.equal, params, twins))


@each
def test_loads_the_state_of_its_twin(optimizer_class):
    params = parameters()
    optimizer = optimizer_class(params, sigma=4)
    optimizer.load_state_dict(TWINS[optimizer_class](params, lr=0.3).state_dict())
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["sigma"]) == (0.3, 4)


@each
def test_stepping_a_saved_parameter_is_noticed(device, optimizer_class):
    give_gradients(params := parameters(device))
    loss = params[0].square().sum()
    optimizer_class(params).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("optimizer_class", "rule"), [RULES[1], RULES[3], RULES[5]])
def test_grad_scaler(device, optimizer_class, rule):
    twins = copy.deepcopy(params := parameters(device, torch.float32, [(40,)]))
    ours, plain = optimizer_class(params, 0.1, **rule), optimizer_class(twins, 0.1, **rule)
    scaler = torch.amp.GradScaler(device, init_scale=256)
    for factor in (1, float("inf"), 2):
        ours.zero_grad()
        scaler.scale(factor * params[0].square().sum()).backward()
        scaler.step(ours)
        scaler.update()
        if factor != float("inf"):
            twins[0].grad = 2 * factor * twins[0].detach()
            plain.step()
    assert_close(params, twins)
    assert scaler.get_scale() == 128


def test_differentiable_adam():
    def stepped(grad):
        param = torch.ones(5, dtype=torch.float64, requires_grad=True).clone()
        param.grad = grad
        LSAdam([param], lr=0.5, eps=1.0, differentiable=True).step()
        return param

    assert torch.autograd.gradcheck(
        stepped, torch.randn(5, dtype=torch.float64, requires_grad=True)
    )


@each
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("order", 0),
        ("order", 9),
        *((n, v) for n in ("lr", "sigma") for v in (-1, torch.nan, torch.inf)),
    ],
)
def test_bad_values_are_refused_before_any_group_moves(optimizer_class, name, value):
    give_gradients(params := parameters())
    with pytest.raises(ValueError, match=f"{name} must be.*{value}"):
        optimizer_class(params, **{name: value})
    before = copy.deepcopy(params)
    optimizer = optimizer_class([{"params": params[:2]}, {"params": params[2:]}])
    optimizer.param_groups[1][name] = value
    with pytest.raises(ValueError, match=f"{name} must be.*{value}"):
        optimizer.step()
    assert all(map(torch.equal, params, before))


@each
def test_a_sparse_gradient_is_refused_before_any_group_moves(optimizer_class):
    give_gradients(params := parameters())
    params[-1].grad = params[-1].grad.to_sparse()
    before = copy.deepcopy(params)
    optimizer = optimizer_class([{"params": params[:2]}, {"params": params[2:]}])
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    assert all(map(torch.equal, params, before))
    assert not optimizer.state


@pytest.mark.parametrize("start", [1.0, torch.tensor(1.0)])
def test_sigma_scheduler(start):
    def build():
        optimizer = LSSGD([{"params": [p]} for p in parameters()[:2]], sigma=start)
        return SigmaScheduler(optimizer, lambda k: (k + 1) / (k + 2))

    scheduler = build()
    assert scheduler.get_last_sigma() == [0.5, 0.5]
    scheduler.step()
    scheduler.step()
    resumed = build()
    resumed.load_state_dict(scheduler.state_dict())
    assert [group["sigma"] for group in resumed.optimizer.param_groups] == [0.75, 0.75]


def test_sigma_scheduler_refuses_what_it_cannot_do():
    with pytest.raises(TypeError, match="SGD has no sigma"):
        SigmaScheduler(torch.optim.SGD(parameters()), float)
    with pytest.raises(ValueError, match="sigma must be"):
        SigmaScheduler(LSSGD(parameters()), lambda k: -1)


def test_a_group_is_split_by_device():
    """The meta device stands in for a second one."""
    params = [*parameters(shapes=[(5,)]), *parameters("meta", shapes=[(3,)])]
    params += parameters(shapes=[(7,)])
    give_gradients(params)
    expected = [p.detach() - reference.smoothed(p.grad, 1) for p in params[::2]]
    with pytest.raises(ValueError, match="one device"):
        LSSGD(params, lr=1, layerwise=False).step()
    LSSGD(params, lr=1).step()
    assert_close([p.detach() for p in params[::2]], expected)


@pytest.mark.parametrize(("optimizer_class", "name"), [(LSSGD, "sgd"), (LSAdamW, "adam")])
def test_the_profiler_sees_the_operator(optimizer_class, name):
    twins = copy.deepcopy(params := parameters())
    give_gradients(params, twins)
    with torch.profiler.profile() as profile:
        optimizer_class(params).step()
    TWINS[optimizer_class](twins).step()
    assert f"lsops::{name}_step_" in [event.name for event in profile.events()]
    assert_close(params, twins)


def test_each_group_keeps_its_smoothing_under_the_twin_s_state_and_a_scheduler():
    weight, bias = torch.nn.Conv2d(2, 4, 3).parameters()
    own = [{"params": [weight], "sigma": 3.0, "dim": (2, 3)}, {"params": [bias], "sigma": 0}]
    optimizer = lsops.optim.LSSGD(own, lr=1.0)
    optimizer.load_state_dict(
        torch.optim.SGD([{"params": [weight]}, {"params": [bias]}]).state_dict()
    )
    assert [(g["sigma"], g["dim"]) for g in optimizer.param_groups] == [(3, (2, 3)), (0, None)]
    assert lsops.optim.SigmaScheduler(optimizer, lambda k: 2).get_last_sigma() == [2, 0]
