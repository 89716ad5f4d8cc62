"""The two processes of test_private_ddp.py: ``ddp_worker.py DIRECTORY``."""

import itertools
import random
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from counting import doubts, no_warnings
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel as DPDDP
from opacus.utils.batch_memory_manager import BatchMemoryManager
from private_support import (
    dataset,
    flat,
    network,
    opacus_engine,
    setup,
    steps_counted,
    train,
    weights,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

from lsops import NoiseStream
from lsops.optim import LSSGD
from lsops.privacy import PrivacyEngine
from lsops.privacy._accounting.account import Account

PARITY = {
    "hooks": (DDP, {}),
    "functorch": (DPDDP, {"grad_sample_mode": "functorch"}),
    "ew": (DPDDP, {"grad_sample_mode": "ew"}),
    "ghost": (DDP, {"grad_sample_mode": "ghost"}),
    "per_layer": (DPDDP, {"clipping": "per_layer", "max_grad_norm": [0.5, 0.1, 9.0, 0.3]}),
    "one_pass": (DDP, {"grad_sample_mode": "one_pass"}),
    "one_pass_dpddp": (DPDDP, {"grad_sample_mode": "one_pass", "loss_reduction": "sum"}),
    "sum": (DDP, {"loss_reduction": "sum"}),
}
NOISE = {
    "fused": {"optimizer": lambda params: LSSGD(params, 1, sigma=0)},
    "plain": {"optimizer": lambda params: torch.optim.SGD(params, 1)},
    "laplace": {"optimizer": lambda params: LSSGD(params, 1, sigma=0), "mechanism": "laplace"},
}
UNEVEN = {
    "hooks": {},
    "ew": {"grad_sample_mode": "ew"},
    "ghost": {"grad_sample_mode": "ghost"},
    "one_pass": {"grad_sample_mode": "one_pass"},
    "strategy_2": {"strategy": "smooth_then_noise"},
}


def seeded_network():
    torch.manual_seed(0)
    return network()


def parity(wrap, options):
    """The weights after 20 steps without noise: ours, then Opacus's."""
    results = []
    for engine, optimizer in (
        (PrivacyEngine(), lambda params: LSSGD(params, 0.05, 0.9, sigma=0)),
        (opacus_engine(), lambda params: torch.optim.SGD(params, 0.05, 0.9)),
    ):
        run = setup(
            engine,
            wrap(seeded_network()),
            optimizer,
            DataLoader(dataset(), batch_size=4, sampler=DistributedSampler(dataset())),
            noise_multiplier=0.0,
            poisson_sampling=False,
            criterion=nn.CrossEntropyLoss(reduction=options.get("loss_reduction", "mean")),
            **options,
        )
        for _ in range(4):
            train(run, run.loader)
        results.append(weights(run))
        if options.get("grad_sample_mode") == "one_pass":  # which Opacus does not have
            options = {**options, "grad_sample_mode": "hooks"}
    return results


def noise(options):
    """The noise on the sum in each of two steps, when both ranks have the same seed."""
    run = setup(model=DDP(nn.Linear(500, 100, bias=False)), noise=NoiseStream(0), **options)
    draws = []
    for _ in range(2):
        before = weights(run)
        train(run, [(torch.zeros(2, 500), torch.tensor([0, 1]))])
        draws.append(8 * (before - weights(run)))
    return torch.stack(draws)


def uneven(options):
    """A pass in which the ranks' batches are often empty, or split into unequal counts of parts."""

    def start(model):
        loader = DataLoader(dataset(), batch_size=2)
        return setup(model=model, loader=loader, noise=NoiseStream(0), **options)

    batches = list(map(list, start(DDP(seeded_network())).loader.batch_sampler))
    replica = DDP(seeded_network())
    run = start(replica)
    manager = BatchMemoryManager(
        data_loader=run.loader, optimizer=run.optimizer, max_physical_batch_size=1
    )
    with manager as loader:
        train(run, loader)
    result = {"batches": batches, "steps": steps_counted(run), "weights": weights(run)}
    run.hooks.cleanup()
    return {**result, "synchronizes_again": replica.require_backward_grad_sync}


def masks():
    run = setup(model=DDP(network()), loader=DataLoader(range(4000), 2000), noise=NoiseStream(0))
    return list(map(list, run.loader.batch_sampler))


def refusal(**options):
    try:
        setup(**options)
    except (ValueError, NotImplementedError) as error:
        return str(error)
    return "accepted"


def step_without_ddp():
    """As under Lightning, whose DDP goes around a module that holds the private one."""
    run = setup(wrap_model=False)
    run.model, before = DDP(nn.Sequential(run.model)), weights(run)
    try:
        train(run, itertools.islice(run.loader, 1))
    except RuntimeError as error:
        return str(error) * (run.engine.steps == 0 and torch.equal(weights(run), before))
    return "accepted"


class Augmented(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + torch.rand(()) + random.random() + np.random.rand(), label  # noqa: NPY002


class Picture:
    """Has what NumPy reads of one of PIL's."""

    def __init__(self, pixels):
        self.pixels, self.__array_interface__ = pixels, pixels.__array_interface__


def stacked(pictures):
    return torch.tensor(np.stack([each.pixels for each in pictures]))


def differences(rank):
    """What each rank is told when only its data or its settings are its own."""
    generator = torch.Generator().manual_seed(rank)
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(rank)
    shuffled = TensorDataset(*dataset()[torch.randperm(40, generator=generator)])
    pictures = list(map(Picture, shuffled.tensors[0].numpy()))

    def fixed(**options):
        sampler = DistributedSampler(dataset(), **options)
        return {"loader": DataLoader(dataset(), 4, sampler=sampler), "poisson_sampling": False}

    options = {
        "split": {"loader": DataLoader(random_split(dataset(), [32, 8], generator)[0], 8)},
        "order": {"loader": DataLoader(shuffled, 8)},
        "augmented order": {"loader": DataLoader(Augmented(*shuffled.tensors), 8)},
        "augmented": {"loader": DataLoader(Augmented(*dataset().tensors), 8)},
        "pictures": {"loader": DataLoader(pictures, 8, collate_fn=stacked)},
        "length": {"loader": DataLoader(dataset(40 - rank), 8)},
        "batch": {"loader": DataLoader(dataset(), 4 + 4 * rank)},
        "noise": {"noise_multiplier": 1.0 + rank},
        "seed": fixed(seed=rank),
        "rank": fixed(rank=0),
    }
    return {name: refusal(model=DDP(network()), **each) for name, each in options.items()}


def accounts(rank):
    """A sound epoch, a resume from both ranks' states, and then one rank's mistake."""
    first, second = (setup(model=DDP(network())) for _ in range(2))
    with no_warnings():
        train(first, first.loader)
    states = [None, None]
    torch.distributed.all_gather_object(states, first.optimizer.state_dict())
    for state in states:
        second.optimizer.load_state_dict(state)
    result = {"resumed": second.engine.steps, "sound": doubts(second.engine)}
    train(second, second.loader if rank == 0 else DataLoader(dataset(), 8))
    Account.of(first.engine.accountant).doubt_if(torch.tensor(rank == 1), "a device knows")
    train(first, first.loader)
    return {**result, "doubts": doubts(second.engine), "flagged": doubts(first.engine)}


def across_wrappers(rank, directory):
    """A sharded model's checkpoint under DDP, whose own is then left for one process."""
    sharded = setup(model=fully_shard(seeded_network(), mesh=init_device_mesh("cpu", (2,))))
    train(sharded, sharded.loader)
    parts = {"module": sharded.model, "optimizer": sharded.optimizer}
    sharded.engine.save_checkpoint(path=directory / "sharded", **parts)
    run = setup(model=DDP(network()))
    parts = {"module": run.model, "optimizer": run.optimizer}
    run.engine.load_checkpoint(path=directory / "sharded", **parts)
    loaded = weights(run)
    train(run, run.loader)
    if rank == 0:
        run.engine.save_checkpoint(path=directory / "replicated.ckpt", **parts)
    return {
        "saved": flat(param.full_tensor() for param in sharded.model.parameters()),
        "loaded": loaded,
        "last": weights(run),
        "path": str(directory / "replicated.ckpt"),
    }


def main(rank, directory):
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", timedelta(minutes=5), world_size=2, rank=rank
    )
    alone = [torch.distributed.new_group([each]) for each in range(2)][rank]
    sharded = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    results = {
        "parity": {name: parity(*case) for name, case in PARITY.items()},
        "noise": {name: noise(options) for name, options in NOISE.items()},
        "uneven": {name: uneven(options) for name, options in UNEVEN.items()},
        "masks": masks(),
        "differences": differences(rank),
        "accounts": accounts(rank),
        "wrappers": across_wrappers(rank, directory),
        "refusals": {
            "FSDP": refusal(model=sharded, grad_sample_mode="hooks"),
            "static_graph": refusal(model=DDP(network(), static_graph=True)),
            "in DDP first": step_without_ddp(),
            "subgroup": refusal(model=DDP(network(), process_group=alone)),
            "DistributedSampler": refusal(model=DDP(network()), poisson_sampling=False),
        },
    }
    torch.save(results, directory / f"{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":  # forking spares each rank the imports
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
