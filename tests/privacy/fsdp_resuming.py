"""What each rank runs of saving and resuming. One group of ranks leaves files for the next."""

import itertools
import os
import signal
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
from counting import doubts, no_warnings
from fsdp_private import ADAM, SGD, private, train
from fsdp_support import Vision, build, refusal, shard, whole
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from lsops.privacy import _files


def start(optimizer=ADAM, place=shard):
    return private(place(build(Vision)), optimizer, noise_multiplier=1.0)


def advance(run, steps):
    train(run, itertools.islice(run.loader, steps))
    return run


def save(run, path, **options):
    run.engine.save_checkpoint(path=path, module=run.model, optimizer=run.optimizer, **options)


def load(run, path):
    return run.engine.load_checkpoint(path=path, module=run.model, optimizer=run.optimizer)


def summary(run):
    states = [run.optimizer.state.get(param, {}) for param in run.network.parameters()]
    return {
        "tensors": whole([*run.network.parameters(), *(s[k] for s in states for k in sorted(s))]),
        "history": list(run.engine.accountant.history),
        "doubts": doubts(run.engine),
    }


def torch_s_arguments(run, way):
    optimizer = run.optimizer.original_optimizer if way == "inner" else run.optimizer
    options = StateDictOptions(flatten_optimizer_state_dict=way == "flat")
    return {"model": run.network, "optimizers": optimizer, "options": options}


def torch_s_state(run, way="torch"):
    states = get_state_dict(**torch_s_arguments(run, way))
    return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))


def torch_s_load(run, directory, way):
    state = torch_s_state(run, way)
    dcp.load(state, checkpoint_id=directory / way)
    set_state_dict(**torch_s_arguments(run, way), **state)
    return run


def loaded_too_early(directory):
    """What ``make_private`` says of an optimizer that has resumed without its budget."""
    network = shard(build(Vision))
    plain = SimpleNamespace(network=network, optimizer=ADAM(network.parameters()))
    torch_s_load(plain, directory, "torch")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        private(network, lambda _: plain.optimizer)
    return " ".join(str(each.message) for each in caught)


def first(directory):
    """Save in both ways, fail to save, and resume on the same ranks."""
    run, path = advance(start(), 1), directory / "engine"
    save(run, path)
    save(advance(run, 2), path, checkpoint_dict={"epoch": 7})
    for way in "torch", "inner", "flat":
        dcp.save(torch_s_state(run, way), checkpoint_id=directory / way)
    stateless = advance(start(lambda params: SGD(params, momentum=0)), 2)
    dcp.save(torch_s_state(stateless), checkpoint_id=directory / "stateless")
    results = {"saved": summary(run), "stateless": summary(stateless)}
    results["straight"] = summary(advance(run, 2))
    with mock.patch.object(_files, "replacing", side_effect=OSError("the disk is full")):
        results["full disk"] = refusal(save, run, path)[0]
    results["no parent"] = refusal(save, run, directory / "absent" / "engine")[0]
    distributed.barrier()
    results["files"] = sorted(each.name[:7] for each in path.iterdir())
    resumed = start()
    with no_warnings():
        load(resumed, path)
    results["resumed"] = summary(advance(resumed, 2))
    results["resumed by torch"] = summary(advance(torch_s_load(start(), directory, "torch"), 2))
    is_last = distributed.get_rank() == distributed.get_world_size() - 1
    results["one path"] = refusal(load, start(), directory / "absent" if is_last else path)[0]
    results["one file"] = refusal(load, start(), path / "checkpoint.pt")[0]
    if is_last:
        run.engine.accountant.history.clear()
    save(run, directory / "doubted")
    return results


def die(directory):
    """The last rank is killed in its fifth step, as the sums are being scattered."""
    run = advance(start(), 3)
    save(run, directory / "killed")
    advance(run, 1)
    before = [param.to_local().clone() for param in run.network.parameters()]
    if distributed.get_rank() == distributed.get_world_size() - 1:
        kill = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        mock.patch("lsops.privacy._distributed.fsdp.sums._reduce_scatter", kill).start()
    error, _ = refusal(advance, run, 1)
    after = [param.to_local() for param in run.network.parameters()]
    is_changed = not all(map(torch.equal, before, after))
    return {"error": error, "steps": run.engine.steps, "changed": is_changed}


def second(directory):
    """Resume each on another number of ranks."""
    run = start()
    rest = load(run, directory / "engine")
    results = {"engine": summary(run), "epoch": rest["epoch"]}
    load(run, directory / "engine")
    results["goes on"] = advance(run, 2).engine.steps, doubts(run.engine)
    for way in "torch", "inner", "flat", "stateless":
        run = start((lambda params: SGD(params, momentum=0)) if way == "stateless" else ADAM)
        results[way] = summary(torch_s_load(run, directory, way))
    results["too early"] = loaded_too_early(directory)
    for name in "killed", "doubted":
        load(run := start(), directory / name)
        results[name] = summary(run)
    return results
