"""What an iteration of ``bench.iteration`` costs on the stand-in GPU, and an estimate for an H100.

    PYTHONPATH=tests/cuda python -m stand_in_gpu.costs --models bert-base --batch 256 --bfloat16

It takes that benchmark's options. With ``--tiny`` it also times the host, which then has all the
work. The estimate gives each launch the longest of its arithmetic, its memory traffic and 2 us. It
knows nothing of caches, of cuBLAS's choices or of the host, and has not been compared with a GPU.
"""

import collections
import gc
import math
import statistics
import sys
import time
import warnings
from typing import NamedTuple

import torch

import stand_in_gpu
from bench import iteration

# An H100 SXM's peak rates, times the shares that large kernels reach.
_FLOPS = {"half": 989e12 * 0.65, "tf32": 494e12 * 0.65, "float32": 67e12 * 0.8}
_BYTES_PER_SECOND, _SHORTEST = 3.35e12 * 0.85, 2e-6


class Costs(NamedTuple):
    launches: list[stand_in_gpu.Launch]
    waits: collections.Counter
    peak: int  # bytes, in the counted iteration
    first_peak: int  # in those before it, which hold the run's experiments

    @property
    def seconds(self):
        return sum(map(seconds_of, self.launches))


def flops_of(launch):
    name, inputs, outputs = launch
    if name in ("mm", "bmm", "addmm", "addmm_", "baddbmm"):
        return 2 * math.prod(outputs[0].shape) * inputs[-1].shape[-2]
    if name == "convolution":
        return 2 * math.prod(outputs[0].shape) * math.prod(inputs[1].shape[1:])
    if name == "convolution_backward":
        products = sum(len(each.shape) > 1 for each in outputs)
        return 2 * math.prod(inputs[0].shape) * math.prod(inputs[2].shape[1:]) * products
    if "attention" in name:
        query = inputs[0].shape
        return (10 if "backward" in name else 4) * math.prod(query) * query[-2]
    return 0


def _bytes_of(launch):
    name, inputs, outputs = launch
    read, written = (sum(each.bytes for each in side) for side in (inputs, outputs))
    if name in ("fill_", "zero_") or name.startswith("nll_loss"):
        return written
    if name in ("index_select", "gather", "index"):
        return 2 * written
    if name in ("index_add_", "scatter_add_"):
        return 3 * inputs[-1].bytes
    return 1.5 * read if name in ("_fused_sgd_", "_foreach_add_") else read + written


def seconds_of(launch):
    arithmetic = 0.0
    if flops := flops_of(launch):
        is_half = any(each.dtype in ("BFloat16", "Half") for each in launch.inputs)
        kind = "half" if is_half else "float32" if "mm" in launch.name else "tf32"
        arithmetic = flops / _FLOPS[kind]
    return max(arithmetic, _bytes_of(launch) / _BYTES_PER_SECOND, _SHORTEST)


def count(name, kind, args):
    """The costs of the third iteration."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    with stand_in_gpu.fused_attention(), stand_in_gpu.dry():
        step = iteration.prepare(name, kind, args)
        torch.cuda.reset_peak_memory_stats()
        step(), step()
        first_peak = torch.cuda.max_memory_allocated() - before
        torch.cuda.reset_peak_memory_stats()
        with stand_in_gpu.launches() as launches, stand_in_gpu.waits() as waits:
            step()
    return Costs(launches, waits, torch.cuda.max_memory_allocated() - before, first_peak)


def host_ratio(name, kind, args, rounds=15):
    with stand_in_gpu.fused_attention():
        steps, ratios = [iteration.prepare(name, each, args) for each in ("ordinary", kind)], []
        gc.collect()
        gc.freeze()
        for _ in range(rounds):
            times = [time.process_time()]
            for step in steps:
                step()
                times.append(time.process_time())
            ratios.append((times[2] - times[1]) / (times[1] - times[0]))
    return statistics.median(ratios)


def main():
    args = iteration.options(["--device", "cuda", *sys.argv[1:]])
    warnings.simplefilter("ignore")
    print("| model | kind | launches | waits | peak, GiB | at first | estimate, ms | host time |")
    print("|---" * 8 + "|")
    for name in args.models:
        plain = count(name, "ordinary", args)
        for kind in "run", *set(args.also) & {"engine"}:
            ours = count(name, kind, args)
            pairs = [
                (len(plain.launches), len(ours.launches)),
                (plain.peak / 2**30, ours.peak / 2**30),
                (plain.first_peak / 2**30, ours.first_peak / 2**30),
                (plain.seconds * 1e3, ours.seconds * 1e3),
            ]
            cells = [f"{theirs:.5g} to {own:.5g}: {own / theirs:.2f}" for theirs, own in pairs]
            cells.insert(1, f"{plain.waits.total()} to {ours.waits.total()}")
            cells.append(f"{host_ratio(name, kind, args):.2f}" if args.tiny else "")
            print(f"| {name} | {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
