"""A whole iteration's time and peak memory in one-pass mode, beside ordinary training and Opacus.

    python -m bench.iteration [--models lenet bert] [--device cuda] [--batch 256]

The contenders take turns, and each round gives one ratio to the ordinary iteration. Rounds go on
until the 95% interval of the median ratio is within 3% of it. Memory is measured in new processes.
"""

import argparse
import gc
import json
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import opacus
import torch
from torch.utils.data import DataLoader, TensorDataset

import lsops
from bench import report, workloads

_TRANSFORMERS = ("bert", "vit", "gpt2", "llama")
TIME_TARGETS = {
    "cpu": {"logistic": 1.4, "mlp": 1.1, "lenet": 1.0, "resnet": 1.2, "lora": 1.05}
    | dict.fromkeys(_TRANSFORMERS, 1.15),
    "cuda": {"bert": 1.3, "gpt2": 1.3},
}
MEMORY_TARGETS = {"resnet": 1.8, "lora": 1.25} | dict.fromkeys(_TRANSFORMERS, 1.25)
PRECISION = 0.03
LEAST_ROUNDS = 9
TURN_SECONDS = 0.05  # a short iteration is repeated for this long, and its median taken


class Contender(NamedTuple):
    iteration: Callable[[], None]
    fetch: Callable[[], None]  # off the clock; it cools the caches, so every contender has one


class PerExample:
    """A workload's loss as the criterion that Opacus's ghost mode wraps."""

    reduction = "mean"

    def __init__(self, losses: Callable[..., torch.Tensor]) -> None:
        self._losses = losses

    def __call__(self, *args: Any) -> torch.Tensor:
        return self._losses(*args)


def prepare(name: str, kind: str, args: argparse.Namespace) -> Contender:
    """``kind`` is "ordinary", "one_pass", or one of Opacus's modes."""
    torch.manual_seed(0)
    is_opacus = kind in ("hooks", "ghost")
    work = workloads.build(name, args.batch, args.tokens, args.tiny, inplace=not is_opacus)
    model, x, y = (item.to(args.device) for item in work[:3])
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer: Any = torch.optim.SGD(params, lr=1e-4, fused=True)
    data = TensorDataset(x, y) if args.from_loader else TensorDataset(y)
    loader = DataLoader(data, len(y))  # every batch has this very size
    extra, rest = {}, [loader]
    if kind == "one_pass":
        optimizer = lsops.optim.LSSGD(params, lr=1e-4, sigma=1.0)
    elif is_opacus and name in ("bert", "lora", "gpt2"):  # it needs a row for each example
        extra["position_ids"] = torch.arange(x.shape[1], device=x.device).repeat(len(x), 1)
    if kind != "ordinary":
        engine = opacus.PrivacyEngine() if is_opacus else lsops.privacy.PrivacyEngine()
        model, optimizer, *rest = engine.make_private(
            module=model,
            optimizer=optimizer,
            criterion=PerExample(work.losses),
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode=kind,
        )

    def fetch() -> None:
        nonlocal x, y
        batch = next(iter(rest[-1]))
        if args.from_loader:
            x, y = batch

    def iteration() -> None:
        optimizer.zero_grad(set_to_none=True)
        output = model(x, **extra)
        (rest[0](output, y) if kind == "ghost" else work.losses(output, y).mean()).backward()
        optimizer.step()

    return Contender(iteration, fetch)


def turn(contender: Contender, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        contender.fetch()
        wait()
        start = time.perf_counter()
        contender.iteration()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def uncertainty(ratios: Sequence[float]) -> float:
    """Half the width of the median's 95% interval, from order statistics, over the median."""
    ordered = sorted(ratios)
    outside = max(math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2), 0)
    return (ordered[-1 - outside] - ordered[outside]) / 2 / statistics.median(ordered)


def better_opacus(name: str, args: argparse.Namespace) -> tuple[str, Contender] | None:
    timed = []
    for kind in ("hooks", "ghost") if args.opacus else ():
        try:
            contender = prepare(name, kind, args)
            best = min(turn(contender, args.device) for _ in range(3))  # the first is cold
            timed.append((best, kind, contender))
        except (RuntimeError, ValueError, TypeError) as error:
            print(f"{name}: Opacus's {kind} mode fails: {str(error)[:70]}", file=sys.stderr)
    return min(timed)[1:] if timed else None


def measure_time(name: str, args: argparse.Namespace) -> dict[str, Any]:
    contenders = {kind: prepare(name, kind, args) for kind in ("ordinary", "one_pass")}
    peer = better_opacus(name, args)
    for contender in contenders.values():
        turn(contender, args.device)
    gc.collect()
    seconds, ours, theirs = [], [], []
    deadline = time.perf_counter() + args.seconds
    while len(ours) < LEAST_ROUNDS or (
        uncertainty(ours) > PRECISION and time.perf_counter() < deadline
    ):
        order = list(contenders)[:: 1 if len(ours) % 2 else -1]
        times = {kind: turn(contenders[kind], args.device) for kind in order}
        seconds.append(times["ordinary"])
        ours.append(times["one_pass"] / times["ordinary"])
    # Opacus is far off and slow to time, so it gets three rounds.
    for _ in range(3 if peer else 0):
        theirs.append(turn(peer[1], args.device) / turn(contenders["ordinary"], args.device))
    return {
        "ordinary_ms": 1e3 * statistics.median(seconds),
        "time": statistics.median(ours),
        "uncertainty": uncertainty(ours),
        "rounds": len(ours),
        "opacus_mode": peer[0] if peer else None,
        "opacus_time": statistics.median(theirs) if peer else None,
    }


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text(encoding="ascii").splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_bytes(name: str, kind: str, args: argparse.Namespace) -> int:
    """The peak of the model, its batch and two iterations, over that of the loaded libraries."""
    small = prepare(name, kind, argparse.Namespace(**{**vars(args), "tiny": True, "batch": None}))
    small.fetch()
    small.iteration()
    before = 0 if args.device == "cuda" else status_bytes("VmRSS")
    contender = prepare(name, kind, args)
    for _ in range(2):
        contender.fetch()
        contender.iteration()
    return (
        torch.cuda.max_memory_allocated()
        if args.device == "cuda"
        else status_bytes("VmHWM") - before
    )


def measure_memory(name: str, argv: Sequence[str]) -> list[int]:
    # glibc then returns each freed tensor at once, so that the peak is that of live memory.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-m", "bench.iteration", *argv, "--peak-of", name]
    kinds = "ordinary", "one_pass"
    return [int(subprocess.check_output([*command, kind], env=environment)) for kind in kinds]


def row(name: str, found: dict[str, Any], device: str) -> str:
    def against(value: float | None, target: float | None) -> str:
        if value is None or target is None:
            return "" if value is None else f"{value:.2f}"
        return f"{value:.2f} ({target:g}: {'met' if round(value, 2) <= target else 'MISSED'})"

    mode = f" {found['opacus_mode']}" if found["opacus_mode"] else ""
    cells = (
        name,
        f"{found['ordinary_ms']:.3g}",
        against(found["time"], TIME_TARGETS[device].get(name)),
        f"{found['uncertainty']:.1%} in {found['rounds']}",
        against(found["opacus_time"], None) + mode,
        against(found.get("memory"), MEMORY_TARGETS.get(name)),
    )
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--models", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    add("--device", default="cpu", choices=TIME_TARGETS)
    add("--batch", type=int, help="in place of each model's own batch size")
    add("--tokens", type=int, default=128, help="in each example of the language models")
    add("--threads", type=int, default=2, help="CPU threads for every contender")
    add(
        "--seconds",
        type=float,
        default=120,
        help="after which a model's rounds end, settled or not",
    )
    add("--opacus", action=argparse.BooleanOptionalAction, default=True)
    add("--memory", action=argparse.BooleanOptionalAction, default=True)
    add("--from-loader", action="store_true", help="train on the fetched batch, not a fixed tensor")
    add("--tiny", action="store_true", help="small models, to try the benchmark itself")
    add("--out", type=Path, default=Path("out/bench/iteration.json"))
    add("--peak-of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")
    if args.peak_of:
        print(peak_bytes(*args.peak_of, args))
        return
    print("Ratios are to the ordinary iteration, with the target in brackets.\n")
    print("| model | ordinary, ms | time | within, rounds | Opacus | memory |")
    print("|---" * 6 + "|")
    results = {}
    for name in args.models:
        found = results[name] = measure_time(name, args)
        if args.memory and name in MEMORY_TARGETS:
            ordinary, private = measure_memory(name, argv)
            found.update(ordinary_mib=ordinary / 2**20, memory=private / ordinary)
        print(row(name, found, args.device), flush=True)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    report.plot_iterations(results, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
