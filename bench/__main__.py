"""Runs every benchmark and prints one table. Other arguments, such as -k, go to pytest."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from bench import report
from bench.targets import TARGETS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", default="cpu", choices=TARGETS)
    parser.add_argument("--threads", type=int, default=2, help="CPU threads for every contender")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="folder for results")
    options, rest = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    saved = options.out / f"{options.device}.json"
    saved.unlink(missing_ok=True)

    command = [sys.executable, "-m", "pytest", str(Path(__file__).parent), "-q", *rest]
    command += [f"--device={options.device}", f"--threads={options.threads}"]
    command += [f"--benchmark-json={saved}", "--benchmark-quiet"]
    status = subprocess.run(command, check=False).returncode
    if not saved.exists() or not saved.stat().st_size:
        return status or 1

    times = report.collect(json.loads(saved.read_text()))
    table = report.table(times, TARGETS[options.device])
    saved.with_suffix(".md").write_text(table + "\n", encoding="utf-8")
    print(table)
    where = f"{options.threads} CPU threads" if options.device == "cpu" else "GPU"
    if report.plot(times, saved.with_suffix(".png"), f"Order-1 solve, sigma 1, float32, {where}"):
        print(f"plot: {saved.with_suffix('.png')}")
    return status


if __name__ == "__main__":
    sys.exit(main())
