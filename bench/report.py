"""Turns the benchmarks' results into a table of ratios and plots."""

import statistics
from pathlib import Path
from typing import Any

from bench.targets import Targets

Times = dict[str, dict[str, float]]  # work -> contender -> seconds


def collect(results: dict[str, Any]) -> Times:
    """Each contender's median over its turns, of the median of each turn's rounds."""
    turns: dict[str, dict[str, list[float]]] = {}
    for entry in results["benchmarks"]:
        info = entry["extra_info"]
        seconds = entry["stats"]["median"] / info["calls"]
        turns.setdefault(entry["group"], {}).setdefault(info["contender"], []).append(seconds)
    times = {
        work: {contender: statistics.median(seconds) for contender, seconds in row.items()}
        for work, row in turns.items()
    }
    for work, row in times.items():  # an FFT at a prime length is held against itself at 2^24
        twin = work.removesuffix(", prime length")
        if twin != work and "lsops" in times.get(twin, {}):
            row["2^24"] = times[twin]["lsops"]
    return times


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.999e-3 else f"{seconds * 1e3:.4g} ms"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.3f}x"


def table(times: Times, targets: Targets) -> str:
    lines = ["| work | lsops | peer | its time | lsops / peer | target |", "|---" * 6 + "|"]
    for work, row in times.items():
        if "size" in work or "lsops" not in row:
            continue
        head = f"{work} | {_duration(row['lsops'])}"
        for peer in (peer for peer in row if peer != "lsops"):
            ratio, limit = row["lsops"] / row[peer], targets.get((work, peer))
            verdict = ""
            if limit is not None:
                verdict = f"{_ratio(limit)}: {'met' if ratio <= limit else '**missed**'}"
            lines.append(
                f"| {head} | {peer} | {_duration(row[peer])} | {_ratio(ratio)} | {verdict} |"
            )
            head = " | "
    return "\n".join(lines)


def plot(times: Times, path: Path, title: str) -> bool:
    """Returns whether there were sizes to plot."""
    curves = {
        "torch.fft route": ("size", "torch.fft"),
        'lsops, method="fft"': ("fft size", "lsops"),
        "lsops": ("size", "lsops"),
        "copy": ("size", "copy"),
    }
    if not any("size" in work for work in times):
        return False
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for label, (prefix, contender) in curves.items():
        found = {
            2 ** int(work.split()[-1]): row[contender]
            for work, row in times.items()
            if work.startswith(prefix) and contender in row
        }
        costs = [seconds / size * 1e9 for size, seconds in found.items()]
        style = {"color": "grey", "linestyle": "--"} if contender == "copy" else {"marker": "."}
        axes.loglog(list(found), costs, label=label, **style)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="elements in one row", ylabel="ns per element", title=title)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(curves), frameon=False)
    figure.savefig(path, dpi=110)
    return True


def plot_iterations(results: dict[str, dict[str, Any]], path: Path) -> None:
    """Each model's private iteration as a multiple of its ordinary one."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    bars = {"time": ("lsops", -0.2), "opacus_time": ("Opacus, its faster mode", 0.2)}
    for key, (label, shift) in bars.items():
        ratios = {i + shift: row[key] for i, row in enumerate(results.values()) if row[key]}
        drawn = axes.bar(list(ratios), list(ratios.values()), 0.4, label=label)
        axes.bar_label(drawn, fmt="%.2f", fontsize=8, padding=-12, color="white")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="not private", zorder=0)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("time over a non-private iteration")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
