"""The ranks of test_run_ranks.py: ``run_worker.py DIRECTORY``."""

import functools
import itertools
import sys
import warnings
from pathlib import Path

import sharpening_support
import test_vision_language as vlm
import torch
from fsdp_worker import launch
from one_pass_support import Net
from run_support import (
    Apply,
    Tagger,
    classify,
    counting,
    definition,
    mlp,
    pad_left,
    pad_right,
    sentences,
    start,
    table,
    token_losses,
)
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdam
from lsops.privacy import Plan, PrivateRun

WRAPPERS = ["ddp", "fsdp"]


def over_a_float(model, batch):
    return classify(model, batch) / batch[0].abs().max().item()


def metered():
    """Only the first rank logs."""
    log = []

    def loss(model, batch):
        if distributed.is_initialized() and not distributed.get_rank():
            log.append(len(batch[0]))
        return classify(model, batch)

    return loss


def only_one_rank_pads():
    return [torch.randint(1, 20, (3 if place == 7 else 5,)) for place in range(12)]


def pretrained_norm():
    model = mlp(nn.BatchNorm1d(24))
    model(torch.randn(30, 6, dtype=torch.float64))
    return model


# The model, the records, the loss, the collator, the units, and whether one pass serves.
CASES = {
    "plain": lambda: (mlp(), table(13), classify, None, None, True),
    "two records": lambda: (mlp(), table(2), classify, None, None, True),
    "owners": lambda: (mlp(), table(), classify, None, [0] * 6 + [1, 2, 3, 3, 4, 5], True),
    "a log": lambda: (mlp(), table(7), metered(), None, None, True),
    "a mean": lambda: (mlp(), table(7), lambda m, b: classify(m, b).mean(), None, None, False),
    "a float": lambda: (mlp(), table(7), over_a_float, None, None, False),
    "centring": lambda: (
        mlp(Apply(lambda h: h - h.mean(0) / 2)),
        table(),
        classify,
        None,
        None,
        False,
    ),
    "batch norm": lambda: (pretrained_norm(), table(), classify, None, None, True),
    "right padding": lambda: (Tagger(), sentences(13), token_losses, pad_right, None, True),
    "left padding": lambda: (Tagger(), only_one_rank_pads(), token_losses, pad_left, None, False),
    "no padding": lambda: (Tagger(), only_one_rank_pads(), token_losses, None, None, False),
}


def wrapped(model, wrapper, **options):
    if wrapper == "ddp":
        return DistributedDataParallel(model)
    for layer in model.children():
        if isinstance(layer, (nn.Linear, nn.Embedding)):
            fully_shard(layer, **options)
    return fully_shard(model, **options)


def whole(tensors):
    full = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors)
    return torch.cat([each.detach().flatten() for each in full])


def sums(case, wrapper):
    torch.manual_seed(0)
    model, records, loss, collate, units, _ = CASES[case]()
    model, size = wrapped(model, wrapper), len(set(units or range(len(records))))
    plan = Plan(noise_multiplier=0, delta=1e-5, batch_size=size, steps=2, max_grad_norm=0.5)
    options = {"collate_fn": collate, "units": units, "part_size": 3}
    run = PrivateRun(model, torch.optim.SGD(model.parameters(), 0), records, loss, plan, **options)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = [whole(param.grad for param in model.parameters()) * size for _ in run]
    return found, sum("one at a time" in str(each.message) for each in seen)


def noise(wrapper):
    """Batches are mostly empty, and the script evaluates and communicates between steps."""
    model, options = wrapped(nn.Linear(6, 300).double(), wrapper), {"noise": NoiseStream(0)}
    loss, data = lambda m, b: 0 * m(b[0]), table(40)
    run, _, _ = start(model, torch.optim.SGD, data, loss, options, batch_size=1)
    found = []
    for _ in run:
        found.append(whole(param.grad for param in model.parameters()) / 1.5)
        with torch.no_grad():
            distributed.all_reduce(model(data[:][0]).sum())
    return torch.stack(found)


def correlated(wrapper):
    """Which units two blocks of three steps use, and their noise."""
    wrap = {"wrap": lambda model: wrapped(model, wrapper)}
    _, steps = counting(12, {"batch_size": 4, "steps": 6, "correlation": 3}, **wrap)
    used = torch.stack([whole([step]) for step in steps])
    model, loss = wrapped(nn.Linear(6, 1000).double(), wrapper), lambda m, b: 0 * m(b[0])
    options = {"noise": NoiseStream(0)}
    run, _, _ = start(
        model, functools.partial(LSSGD, sigma=0), None, loss, options, steps=6, correlation=3
    )
    weights = [whole(model.parameters()), *(whole(model.parameters()) for _ in run)]
    return used, torch.stack(weights).diff(dim=0) * 10 / (0.01 * 1.5)


def sharpened(wrapper):
    """Steps in one pass and one at a time, and of noise alone, plain and sharpened."""
    mean, nothing = lambda *args: classify(*args).mean(), lambda *args: 0 * classify(*args)
    moves, plan = [], {"batch_size": 9, "steps": 1, "max_grad_norm": 0.7, "strategy": "sharpen"}
    for loss, noise, sigma in (classify, 0, 10), (mean, 0, 10), (nothing, 1, 0), (nothing, 1, 10):
        torch.manual_seed(0)
        model, data = wrapped(sharpening_support.cnn(), wrapper), sharpening_support.images(2, 7, 8)
        before = whole(model.parameters())
        optimizer = sharpening_support.spatial(model, data, sigma=sigma)
        own = Plan(noise_multiplier=noise, delta=1e-5, **plan)
        list(PrivateRun(model, optimizer, data, loss, own, part_size=2, noise=NoiseStream(0)))
        moves.append((before - whole(model.parameters())) * 9)
    model = wrapped(nn.LayerNorm(6).double(), wrapper)
    return moves, error_of(lambda: start(model, LSSGD, strategy="sharpen"))


def monitored(wrapper):
    torch.manual_seed(0)
    plan = {"batch_size": 13, "steps": 1, "max_grad_norm": 2.0, "clipping": "adaptive"}
    found = []
    for noise in 0, 0.01:
        model = wrapped(mlp(), wrapper) if wrapper else mlp()
        run, _, _ = start(model, data=table(13), noise_multiplier=noise, **plan)
        found += [[*vars(run.statistics()).values(), run.max_grad_norm] for _ in run]
    return found


def half_precision():
    torch.manual_seed(0)
    model = wrapped(mlp().float(), "fsdp", mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    data = [(x.float(), y) for x, y in table(10)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "units are worked")
        list(start(model, torch.optim.SGD, data, noise_multiplier=0, steps=1)[0])
    return whole(param.grad for param in model.parameters()) * 10


def resumable(wrapper, sampling):
    torch.manual_seed(0)
    model = mlp() if wrapper is None else wrapped(mlp(), wrapper)
    return start(model, LSAdam, epsilon=3.0, sampling=sampling)


def moments(optimizer):
    return whole(state["exp_avg"] for state in optimizer.state.values())


def error_of(function, *args):
    try:
        function(*args)
    except (ValueError, OSError) as error:
        return str(error)


def other_layers(is_sharded):
    """The first rank's batches skip a layer."""
    model = Net(
        lambda m, x: m.b(m.a(x)) if distributed.get_rank() else m.b(x),
        a=nn.Linear(6, 6),
        b=nn.Linear(6, 3),
    ).double()
    for layer in [model.a] * is_sharded + [model.b, model]:
        fully_shard(layer)
    try:
        return len(list(start(model, steps=2)[0]))
    except RuntimeError as error:
        return str(error)


def with_images():
    """Qwen2-VL's images are worked singly, so only its language model's layers are units."""
    torch.manual_seed(0)
    model, records = vlm.built("qwen2_vl")
    expected = definition(model, records, vlm.losses, vlm.BOUND, vlm.collate)
    for layer in *model.model.language_model.layers, model:
        fully_shard(layer)
    plan = Plan(noise_multiplier=0, delta=1e-5, batch_size=4, steps=1, max_grad_norm=vlm.BOUND)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "units are worked one at a time")
        list(PrivateRun(model, optimizer, records, vlm.losses, plan, collate_fn=vlm.collate))
    return float((whole(param.grad for param in model.parameters()) * 4 - expected).norm())


def common(wrapper):
    shuffled = {"batch_size": 5, "epochs": 1, "sampling": "shuffle"}
    wrap = {"wrap": lambda model: wrapped(model, wrapper)}
    _, steps = counting(13, shuffled, **wrap)
    return {
        "sums": {case: sums(case, wrapper) for case in CASES},
        "noise": noise(wrapper),
        "correlated": correlated(wrapper),
        "sharpened": sharpened(wrapper),
        "monitored": monitored(wrapper),
        "shuffled": [whole([step]) for step in steps],
    }


def three(directory):
    found = {wrapper: common(wrapper) for wrapper in WRAPPERS}
    for wrapper, sampling in itertools.product(WRAPPERS, ("poisson", "shuffle")):
        run, model, optimizer = resumable(wrapper, sampling)
        list(itertools.islice(run, 3))
        run.save(directory / f"{wrapper}-{sampling}.pt")
        state = whole(model.parameters()), moments(optimizer)
        list(run)
        found[wrapper, sampling] = *state, run.report().epsilon
    return found


def resumed(path, wrapper, sampling):
    run, model, optimizer = resumable(wrapper, sampling)
    run.load(path)
    state = whole(model.parameters()), moments(optimizer)
    assert list(run) == [4, 5, 6, 7, 8]
    return *state, run.report().epsilon


def after_a_head_of_one_row():
    """The steps in a second run's report, of which only rank 0's shard shows the first two."""
    model, data = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 1)).double(), table(40)
    fully_shard(model)
    for steps in 2, 1:
        model[0].requires_grad_(steps == 1)
        run, _, _ = start(model, data=data, loss=lambda m, b: m(b[0])[:, 0], steps=steps)
        list(run)
        model.load_state_dict(model.state_dict())
    return run.report().history


def two(directory):
    found, rank = {wrapper: common(wrapper) for wrapper in WRAPPERS}, distributed.get_rank()
    for saver, loader, sampling in itertools.product(WRAPPERS, WRAPPERS, ("poisson", "shuffle")):
        path = directory / f"{saver}-{sampling}.pt"
        found[saver, loader, sampling] = resumed(path, loader, sampling)
    for wrapper in WRAPPERS:
        run, model, _ = resumable(wrapper, "poisson")
        before = whole(model.parameters())
        paths = ["ddp-poisson.pt", "missing.pt"], ["ddp-poisson.pt", "fsdp-poisson.pt"]
        errors = [error_of(run.load, directory / each[rank]) for each in paths]
        errors.append(error_of(lambda m=model: start(m, steps=5 + rank)))
        found[wrapper]["errors"] = errors, run.steps, torch.equal(before, whole(model.parameters()))
    found["images"], found["head"] = with_images(), after_a_head_of_one_row()
    return found | {"half": half_precision(), "layers": list(map(other_layers, (True, False)))}


if __name__ == "__main__":
    for job, size in (three, 3), (two, 2):
        assert launch(job, size, Path(sys.argv[1])) == [0] * size
