"""What each rank runs of private training under ``fully_shard``."""

import contextlib
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import torch
from counting import doubts, no_warnings
from fsdp_support import (
    EXAMPLES,
    T5,
    Choosy,
    Language,
    Llama,
    Mixtral,
    Vision,
    build,
    mesh,
    refusal,
    sentences,
    shard,
    whole,
)
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel as DPDDP
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdamW
from lsops.privacy import DPLSSGD, PrivacyEngine
from lsops.privacy._accounting.account import Account
from lsops.privacy._distributed.fsdp import sums

BATCH, BOUND = 3, 2.0  # an epoch is 10 steps
SGD = functools.partial(LSSGD, lr=0.1, momentum=0.9, sigma=3)
ADAM = functools.partial(LSAdamW, lr=0.01, order=2, eps=1e-3)
HALF = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
EARLY_STREAM = NoiseStream(0)  # made before there are ranks, so all have the very same


def private(network, optimizer=SGD, data=None, batch=BATCH, seed=0, **options):
    engine = PrivacyEngine()
    defaults = {"noise_multiplier": 0.0, "max_grad_norm": BOUND, "grad_sample_mode": "one_pass"}
    options = {**defaults, "noise": NoiseStream(seed), **options}
    model, optimizer, loader = engine.make_private(
        module=network,
        optimizer=optimizer(network.parameters()),
        data_loader=DataLoader(sentences() if data is None else data, batch),
        clipping="per_layer" if isinstance(options["max_grad_norm"], list) else "flat",
        **options,
    )
    model = model if isinstance(model, nn.Module) else network
    return SimpleNamespace(
        engine=engine, network=network, model=model, optimizer=optimizer, loader=loader
    )


def loss(run, ids, labels, views=1):
    inputs = [ids, ids.flip(1)][:views]
    return sum(run.network.loss(run.model(each, labels), labels) for each in inputs)


def train(run, batches, parts=None, views=1):
    for ids, labels in batches:
        run.optimizer.zero_grad()
        for part in zip(ids.split(parts or 99), labels.split(parts or 99), strict=True):
            loss(run, *part, views).backward()
        run.optimizer.step()


def accumulate(run, batches, parts):
    """FSDP's idiom, which keeps all units gathered between parts."""
    for ids, labels in batches:
        run.optimizer.zero_grad()
        pieces = list(zip(ids.split(parts), labels.split(parts), strict=True))
        for part in pieces:
            run.network.set_requires_gradient_sync(part is pieces[-1])
            run.network.set_reshard_after_backward(part is pieces[-1])
            run.network.set_is_last_backward(part is pieces[-1])
            loss(run, *part).backward()
        run.optimizer.step()


def evaluate_often(run, batches, parts):
    """Passes without gradients around each part. The last leaves the root's parameters gathered."""
    evaluate = torch.no_grad()(loss)
    for ids, labels in batches:
        run.optimizer.zero_grad()
        for part in zip(ids.split(parts), labels.split(parts), strict=True):
            evaluate(run, *part)
            own = loss(run, *part)
            evaluate(run, *part)
            own.backward()
            evaluate(run, *part)
        run.optimizer.step()


def parity(model=(), fsdp=(), physical=None, loop=train, bucket=sums._BUCKET, **options):
    """An epoch without noise."""
    own = {name: options.pop(name) for name in ("parts", "views") if name in options}
    run = private(shard(build(**dict(model)), **dict(fsdp)), **options)
    manager = physical and BatchMemoryManager(
        data_loader=run.loader, optimizer=run.optimizer, max_physical_batch_size=physical
    )
    buckets = mock.patch.object(sums, "_BUCKET", bucket)
    with no_warnings(), buckets, manager or contextlib.nullcontext(run.loader) as loader:
        loop(run, loader, **own)
    spent = {"steps": run.engine.steps, "doubts": run.engine.report(1e-5).doubts}
    return {**spent, "weights": whole(run.network.parameters())}


PARITY = {
    "LSSGD": {},
    "LSAdamW": {"optimizer": ADAM, "model": {"kind": Vision}},
    "torch's Adam": {"optimizer": functools.partial(torch.optim.Adam, eps=1e-3)},
    "small buckets": {"model": {"kind": Vision}, "bucket": 100},
    "checkpointing": {"model": {"checkpoints": True}},
    "loss inside": {"model": {"has_loss": True}, "fsdp": {"reshard_after_forward": True}},
    "kept gathered": {"fsdp": {"reshard_after_forward": False}, "wrap_model": False},
    "per layer": {"model": {"kind": Vision}, "max_grad_norm": [0.5, 0.1, 9.0, 0.3, 1, 2, 0.2]},
    "BatchMemoryManager": {"model": {"kind": Vision}, "physical": 1},
    "parts and views": {"model": {"kind": Vision}, "parts": 2, "views": 2},
    "accumulation": {"parts": 2, "loop": accumulate},
    "evaluation": {"model": {"kind": Vision}, "parts": 2, "loop": evaluate_often},
    "bfloat16": {"model": {"kind": Vision, "dtype": torch.float32}, "fsdp": {"mp_policy": HALF}},
    "Llama": {"model": {"kind": Llama}},
    "Mixtral": {"model": {"kind": Mixtral}},
    "T5": {"model": {"kind": T5}},
}
CASES = {2: list(PARITY), 3: ["LSSGD", "LSAdamW", "BatchMemoryManager"]}  # by the number of ranks


def batches():
    return list(map(list, private(shard(build())).loader.batch_sampler))


class Wide(nn.Module):
    """Its gradients are zero, and it has many shard edges."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(40, 6, bias=False) for _ in range(100))

    def forward(self, x, labels):
        return self.layers[0](x)

    def loss(self, output, labels):
        return output.mean()


def noise(optimizer):
    """The updates of four steps, times the batch size, and what this rank holds."""
    data = TensorDataset(torch.zeros(EXAMPLES, 40).double(), torch.zeros(EXAMPLES))
    run = private(shard(build(Wide)), optimizer, data, noise=EARLY_STREAM, noise_multiplier=1.5)
    params, seen = list(run.network.parameters()), []
    for batch in [None, *itertools.islice(run.loader, 4)]:
        train(run, [batch] if batch else [])
        seen.append(torch.stack([param.detach().to_local() for param in params]))
    sums = {p.summed_grad.untyped_storage().data_ptr(): p.summed_grad for p in params}.values()
    return {
        "updates": -BATCH * torch.stack(seen).diff(dim=0),  # step, tensor, row, column
        "held": sum(each.untyped_storage().nbytes() for each in sums) / (100 * 240 * 8),
    }


def state_share():
    run = private(shard(build(Vision)), ADAM)
    train(run, itertools.islice(run.loader, 1))
    moments = [state["exp_avg"] for state in run.optimizer.state.values()]
    return sum(each.to_local().numel() for each in moments) / sum(map(torch.numel, moments))


def refusals():
    size, rank = distributed.get_world_size(), distributed.get_rank()
    groups = [distributed.new_group([each]) for each in range(size)]
    grid = init_device_mesh("cpu", (1, size), mesh_dim_names=("replicas", "shards"))
    plain, partly, stale = build(Vision), build(Vision), build(Vision)
    fully_shard(partly.head, mesh=mesh())
    earlier = SGD(stale.parameters())
    columns = fully_shard(
        nn.Linear(6, 6, False), mesh=mesh(), shard_placement_fn=lambda _: Shard(1)
    )
    parallel = parallelize_module(plain, mesh(), {"head": ColwiseParallel()})
    good, inside = shard(build(Vision)), DPDDP(build(Vision))
    shard(inside.module)
    cases = {
        "grad_sample_mode='hooks'": (good, {"grad_sample_mode": "hooks"}),
        "mechanism='laplace'": (good, {"mechanism": "laplace"}),
        "strategy='smooth_then_noise'": (good, {"strategy": "smooth_then_noise"}),
        "need a gather": (good, {"optimizer": functools.partial(LSSGD, dim=0)}),
        "Shard(dim=1)": (columns, {}),
        "HSDP": (shard(build(Vision), mesh=grid), {}),
        "tensor parallelism": (parallel, {}),
        "subgroup": (shard(build(Vision), mesh=DeviceMesh.from_group(groups[rank], "cpu")), {}),
        "has not sharded it": (partly, {}),
        "together with DDP": (inside, {}),
        "first FSDP": (
            FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu")),
            {},
        ),
        "make it after fully_shard": (shard(stale), {"optimizer": lambda _: earlier}),
    }
    alone = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 1}
    with mock.patch.object(DeviceMesh, "device_type", "cuda"):  # the shards stay on the CPU
        offloaded = refusal(private, good)
    return {
        "CPUOffloadPolicy": offloaded,
        **{name: refusal(private, model, **options) for name, (model, options) in cases.items()},
        "private training in one pass": refusal(DPLSSGD, good.parameters(), **alone),
    }


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(0)


class Mixing(Vision):
    def forward(self, ids, labels):
        return Leak.apply(super().forward(ids, labels))


def mistakes():
    """What each rank is told of a mistake that only the last one makes, or can see."""
    is_last = distributed.get_rank() == distributed.get_world_size() - 1
    run = private(shard(build(Vision)), batch=15, noise_multiplier=1.0)
    before, results = whole(run.network.parameters()), {}

    def twice(ids, labels):
        run.optimizer.zero_grad()
        for _ in range(1 + is_last):
            loss(run, ids, labels).backward()
        run.optimizer.step()

    def no_step(ids, labels):
        loss(run, ids, labels).backward()
        if is_last:
            run.optimizer.zero_grad()
            loss(run, ids, labels)
        run.optimizer.step()

    def evaluation(ids, labels):
        run.optimizer.zero_grad()
        loss(run, ids, labels).backward()
        with torch.set_grad_enabled(is_last):
            loss(run, ids, labels)

    def less_noise(*batch):
        run.optimizer.noise_multiplier = 1.0 - is_last / 2
        try:
            train(run, [batch])
        finally:
            run.optimizer.noise_multiplier = 1.0

    def penalty(ids, labels):
        run.optimizer.zero_grad()
        (loss(run, ids, labels) + run.network.head.weight.sum()).backward()
        run.optimizer.step()

    for mistake in twice, no_step, evaluation, less_noise, penalty:
        results[mistake.__name__] = refusal(mistake, *next(iter(run.loader)))[0]
    results["changed"] = run.engine.steps, not torch.equal(before, whole(run.network.parameters()))
    train(run, run.loader)
    results["goes on"] = run.engine.steps, doubts(run.engine)
    train(run, [sentences()[:4]] if is_last else itertools.islice(run.loader, 1))
    results["doubts"] = doubts(run.engine)
    flagged = private(shard(build(Vision)))
    Account.of(flagged.engine.accountant).doubt_if(torch.tensor(is_last), "a device knows")
    train(flagged, itertools.islice(flagged.loader, 2))
    results["flagged"] = doubts(flagged.engine)
    mixing = private(shard(build(Mixing)))
    results["mixing"] = refusal(train, mixing, [sentences()[: 1 + is_last]])[0]
    for name, options in ("layers", {}), ("cure", {"is_sharded": False}), ("count", {"counts": 1}):
        choosy = private(shard(build(Choosy, **options)), batch=15)
        results[name] = refusal(train, choosy, itertools.islice(choosy.loader, 1))[0]
    for name, layer in ("root", ""), ("layer", "hidden"):
        late = private(build(Vision))
        fully_shard(late.network.get_submodule(layer), mesh=mesh())
        results[f"late {name}"] = refusal(train, late, itertools.islice(late.loader, 1))[0]
    return results


def after_a_head_of_one_row(directory):
    """The count of an engine with steps by hand, and earlier ones that only rank 0 can see."""
    model = fully_shard(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), mesh=mesh())
    data = TensorDataset(torch.arange(90.0).view(30, 3).sin())

    def steps_after(run, steps):
        for (x,) in itertools.islice(run.loader, steps):
            run.optimizer.zero_grad()
            run.model(x).mean().backward()
            run.optimizer.step()
        model.load_state_dict(model.state_dict())
        return run.engine.steps

    model[0].requires_grad_(False)
    steps_after(private(model, data=data, noise_multiplier=1.0), 2)
    model[0].requires_grad_(True)
    run = private(model, data=data, noise_multiplier=1.0)
    run.engine.accountant.history.append((2.0, 0.5, 10))
    found = [steps_after(run, 1), steps_after(run, 1)]
    run.engine.save_checkpoint(path=directory / "by hand", module=run.model)
    return [*found, run.engine.steps]


def cleanup():
    """After ``cleanup()``, the gradients are FSDP's own again."""
    run, (ids, labels) = private(shard(build(Language))), sentences()[:4]
    train(run, itertools.islice(run.loader, 1))
    run.model.cleanup()
    run.network.loss(run.network(ids, labels), labels).backward()
    grad = run.network.words.weight.grad
    return 0 if grad is None else grad.full_tensor().abs().sum().item()


def run():
    plain = functools.partial(torch.optim.SGD, lr=1)
    return {
        "batches": batches(),
        "parity": {name: parity(**PARITY[name]) for name in CASES[distributed.get_world_size()]},
        "noise": {"LSSGD": noise(functools.partial(LSSGD, lr=1, sigma=2)), "SGD": noise(plain)},
        "state": state_share(),
        "refusals": refusals(),
        "mistakes": mistakes(),
        "cleanup": cleanup(),
    }
