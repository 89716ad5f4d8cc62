"""One-pass clipping with the engine's options, and in the loops that scripts have."""

import copy
import gc
import io
import weakref

import pytest
import torch
from counting import doubts, no_warnings
from one_pass_support import (
    SIZE,
    Net,
    assert_exact,
    clipped,
    example_gradients,
    own_batches,
    private,
    score,
    summed,
)
from opacus.schedulers import ExponentialGradClip, ExponentialNoise
from opacus.utils.batch_memory_manager import BatchMemoryManager
from private_support import clipped_sum, dataset, setup, steps_counted, train, weights
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdam

N = SIZE
PER_LAYER = {"clipping": "per_layer", "max_grad_norm": [0.5, 0.1, 9.0, 0.3, 0.2, 0.1]}
SMOOTH_FIRST = {"strategy": "smooth_then_noise"}
OPTIONS = {
    "flat": {},
    "per layer": PER_LAYER,
    "laplace": {"mechanism": "laplace"},
    "laplace per layer": {"mechanism": "laplace", **PER_LAYER},
    "strategy 2": SMOOTH_FIRST,
    "strategy 2 with laplace": {"mechanism": "laplace", **SMOOTH_FIRST},
    "no wrapper": {"wrap_model": False},
    "sum": {"loss_reduction": "sum", "criterion": nn.CrossEntropyLoss(reduction="sum")},
    "LSAdam": {"optimizer": lambda params: LSAdam(params, 0.01)},
    "RMSprop": {"optimizer": lambda params: torch.optim.RMSprop(params, 0.003)},
    "fused AdamW": {"optimizer": lambda params: torch.optim.AdamW(params, fused=True)},
}


def network():
    """It has dense, Gram and rank-one terms."""
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 20, 3), nn.Tanh(), nn.Conv2d(20, 20, 1), nn.Flatten(), nn.Linear(80, 3)
    return nn.Sequential(*layers).double()


def runs(batch=8, **options):
    """The same noisy run in one-pass mode and in hooks mode."""
    images, labels = dataset().tensors
    loader = DataLoader(list(zip(images.double(), labels, strict=True)), batch)
    return [
        setup(None, network(), loader=loader, noise=NoiseStream(0), grad_sample_mode=m, **options)
        for m in ("one_pass", "hooks")
    ]


def assert_alike(ours, theirs):
    assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-9)
    assert ours.engine.accountant.history == theirs.engine.accountant.history
    assert steps_counted(ours)
    assert not doubts(ours.engine)


@pytest.mark.parametrize("physical", [None, 3])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_epoch_equals_that_of_hooks_mode(name, physical):
    pair = runs(**OPTIONS[name])
    for run in pair:
        manager = BatchMemoryManager(
            data_loader=run.loader, optimizer=run.optimizer, max_physical_batch_size=physical
        )
        train(run, manager.__enter__() if physical else run.loader)
    assert_alike(*pair)


@pytest.mark.parametrize("name", ["flat", "per layer"])
def test_schedulers(name):
    pair = runs(**OPTIONS[name])
    for run in pair:
        schedulers = [
            ExponentialGradClip(run.optimizer, gamma=0.5),
            ExponentialNoise(run.optimizer, gamma=1.5),
            torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5),
        ]
        for batch in run.loader:
            train(run, [batch])
            for scheduler in schedulers:
                scheduler.step()
    assert_alike(*pair)


@pytest.mark.parametrize("name", ["flat", "sum", "per layer", "strategy 2"])
def test_plain_accumulation_over_the_parts_of_a_batch(name):
    ours, theirs = runs(**OPTIONS[name])
    with no_warnings():
        for images, labels in ours.loader:
            for part in zip(images.split(3), labels.split(3), strict=True):
                ours.criterion(ours.model(part[0]), part[1]).backward()
            ours.optimizer.step()
            ours.optimizer.zero_grad()
    train(theirs, theirs.loader)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("physical", [None, 1])
@pytest.mark.parametrize("name", ["flat", "laplace", "RMSprop"])
def test_the_stand_in_for_an_empty_batch_gets_no_weight(name, physical):
    """Its twin is given the same examples, and no row at all where there is none."""
    ours, theirs = runs(batch=1, **OPTIONS[name])
    manager = BatchMemoryManager(
        data_loader=ours.loader, optimizer=ours.optimizer, max_physical_batch_size=physical
    )
    train(ours, manager.__enter__() if physical else ours.loader)
    drawn = list(map(list, runs(batch=1)[0].loader.batch_sampler))
    assert {0, 1, 2} <= set(map(len, drawn))
    images, labels = dataset().tensors
    with own_batches():
        train(theirs, [(images[at].double(), labels[at]) for at in drawn])
    assert_alike(ours, theirs)


@pytest.mark.parametrize("wrap_model", [True, False])
def test_the_model_s_zero_grad_forgets_a_backward_pass(wrap_model):
    ours, theirs = runs(wrap_model=wrap_model)
    for images, labels in ours.loader:
        for scale in 3, 1:
            ours.model.zero_grad()
            ours.criterion(ours.model(scale * images), labels).backward()
        ours.optimizer.step()
    train(theirs, theirs.loader)
    assert_alike(ours, theirs)


def layers():
    return nn.Sequential(nn.Linear(N, 40), nn.Tanh(), nn.Linear(40, 40)).double()


def features():
    return torch.randn(N, N, N, dtype=torch.float64)


def assert_goes_on(run, plain):
    x = features()
    expected = clipped_sum(example_gradients(plain, [x]), 1.0)
    assert (clipped(run, [x]) - expected).norm() < 1e-9


def test_the_views_of_an_example_are_clipped_together():
    def losses(model, inputs):
        (x,) = inputs
        return score(model(x)) + score(model(x.flip(1)[:, :3]) * model(x.sin()[:, :3]))

    assert_exact(layers(), [features()], losses)


def test_several_outputs_and_what_a_forward_hook_keeps():
    model, kept = Net(lambda m, x: {"a": m.a(x), "b": (m.a[0](x.cos()), None)}, a=layers()), []
    model.a[1].register_forward_hook(lambda layer, args, output: kept.append(output))
    model.a[2].register_forward_hook(lambda layer, args, output: output * layer.bias)

    def losses(model, inputs):
        output = model(*inputs)
        return score(output["a"]) + score(output["b"][0]) + score(kept.pop())

    assert_exact(model, [features()], losses)


def test_dropout_and_drop_path_are_those_of_the_forward_pass():
    def forward(m, x):
        h = m.drop(m.a(x))
        return m.b(h * h.new_empty(len(h), 1, 1).bernoulli_(0.8) + torch.randn_like(h))

    model, x = Net(forward, a=nn.Linear(N, N), b=layers(), drop=nn.Dropout()).double(), features()
    torch.manual_seed(1)
    each = score(model(x))
    found = [torch.autograd.grad(loss, model.parameters(), retain_graph=True) for loss in each]
    expected = clipped_sum([torch.stack(column) for column in zip(*found, strict=True)], 1.0)
    run = private(model, noise=NoiseStream(0))
    torch.manual_seed(1)
    assert (clipped(run, [x]) - expected).norm() < 1e-9


def test_a_layer_that_is_unfrozen_later():
    model = layers()
    plain = copy.deepcopy(model)
    model[0].requires_grad_(False)
    run = private(model)
    clipped(run, [features()])
    model[0].requires_grad_(True)
    run.optimizer.add_param_group({"params": list(model[0].parameters())})
    x = features()
    clipped(run, [x])
    found = torch.cat([param.summed_grad.flatten() for param in model.parameters()])
    assert (found - clipped_sum(example_gradients(plain, [x]), 1.0)).norm() < 1e-9


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_interrupt_leaves_nothing_behind(where):
    def stop(*args):
        raise KeyboardInterrupt

    def hook(layer, args, output):
        return stop() if where == "forward" else output.register_hook(stop) and None

    model = layers()
    plain, run = copy.deepcopy(model), private(model)
    clipped(run, [features()])
    with model[1].register_forward_hook(hook), pytest.raises(KeyboardInterrupt):
        clipped(run, [features()])
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert_goes_on(run, plain)


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies(duplicate):
    model = layers()
    plain, run = copy.deepcopy(model), private(model)
    clipped(run, [features()])
    alone = duplicate(run.model)
    alone(features()).sum().backward()
    assert all(param.grad is not None for param in alone.parameters())
    twin = copy.copy(run)
    twin.model, twin.optimizer = duplicate((run.model, run.optimizer))
    if duplicate is pickled:
        with pytest.raises(RuntimeError, match="give it to make_private again"):
            twin.optimizer.step()
        twin = private(twin.model, optimizer=lambda _: twin.optimizer)
        assert twin.engine.steps == 1
    for each in twin, run:
        assert_goes_on(each, plain)


@pytest.mark.parametrize("wrap_model", [True, False])
def test_cleanup_leaves_a_plain_model(wrap_model):
    model = layers()
    names, run = set(vars(model)), private(model, wrap_model=wrap_model)
    clipped(run, [features()])
    run.hooks.cleanup()
    model.zero_grad()
    model(features()).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert set(vars(model)) == names
    assert all(param.grad is not None for param in model.parameters())


@pytest.mark.parametrize("what", ["model", "model before", "layer", "step"])
def test_torch_compile(what):
    torch.compiler.reset()
    model = layers()
    plain = copy.deepcopy(model)
    if what == "layer":
        model[2].compile(backend="aot_eager")
    run = private(torch.compile(model, backend="aot_eager") if what == "model before" else model)
    if what == "model":
        run.model = torch.compile(run.model, backend="aot_eager")

    def step(x):
        run.optimizer.zero_grad()
        score(run.model(x)).mean().backward()
        run.optimizer.step()

    step = torch.compile(step, backend="eager") if what == "step" else step
    for x in features(), features():
        with own_batches():
            step(x)
        assert (summed(run) - clipped_sum(example_gradients(plain, [x]), 1.0)).norm() < 1e-9


def varied():
    """It uses every kind of term, a shared value, and a loss of its own."""

    def forward(m, ids, labels):
        h = m.norm(m.table(ids) + m.places(torch.arange(N, device=ids.device)) * m.gain.exp())
        h = h + m.gain.expand_as(h)
        h = m.conv(m.wide(h).mT).gather(2, ids.argmax(1)[:, None, None].expand(-1, 40, 1))[..., 0]
        return nn.functional.cross_entropy(h @ m.table.weight.T, labels)

    return Net(
        forward,
        table=nn.Embedding(50, 40),
        places=nn.Embedding(N, 40),
        gain=torch.zeros(40),
        norm=nn.LayerNorm(40),
        wide=nn.Linear(40, 40),
        conv=nn.Conv1d(40, 40, 3, padding=1),
    )


def token_step(run, device="cpu"):
    ids = torch.randint(50, (N, N), device=device)
    run.model(ids, ids[:, 0]).backward()
    with own_batches():
        run.optimizer.step()


@pytest.mark.parametrize("ending", ["step", "zero_grad", "no backward"])
def test_a_pass_s_tensors_are_freed_without_the_garbage_collector(ending):
    model, watched = varied(), []
    for layer in model.children():
        layer.register_forward_hook(
            lambda layer, args, output: watched.append(weakref.ref(output.untyped_storage()))
        )
    run, ids = private(model), torch.randint(50, (N, N))
    gc.disable()
    try:
        for _ in range(3):
            if ending == "step":
                token_step(run)
            elif ending == "zero_grad":
                run.model(ids, ids[:, 0]).backward()
                run.optimizer.zero_grad()
            else:
                run.model(ids, ids[:, 0])
        assert [each() is None for each in watched[5:]] == [True] * 10
    finally:
        gc.enable()


def test_no_gram_matrix_costs_more_than_the_dense_gradient():
    sizes = []

    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    def forward(m, ids):
        h = m.conv(m.wide(m.wide(m.table(ids))).mT).mT
        return h @ m.table.weight.T

    parts = {"wide": nn.Linear(64, 64), "conv": nn.Conv1d(64, 64, 3, padding=1)}
    run = private(Net(forward, table=nn.Embedding(64, 64), **parts))
    with Largest():
        assert clipped(run, [torch.randint(64, (2, 2048))]).any()
    assert 2 * 2048 * 64 <= max(sizes) < 2048**2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_after_the_first_step_nothing_waits_for_a_gpu():
    run = private(varied().cuda(), optimizer=lambda p: LSSGD(p, 0.1), noise_multiplier=1.0)
    token_step(run, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        token_step(run, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.engine.steps == 2


def test_a_first_argument_need_not_be_the_batch():
    model = Net(lambda m, places, x: m.a(x) + m.e(places), a=nn.Linear(N, N), e=nn.Embedding(N, N))
    x, places = features(), torch.arange(N)[None]
    samples = example_gradients(model.double(), [x], lambda m, rows: m(places, *rows).mean())
    run = private(model, data=x)
    run.model(places, next(iter(run.loader))).mean().backward()
    run.optimizer.step()
    assert (summed(run) - clipped_sum(samples, 1.0)).norm() < 1e-9
    assert not doubts(run.engine)
