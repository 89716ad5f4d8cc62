"""Held-out loss, time and peak memory of PrivateSFTTrainer, beside TRL's own SFTTrainer.

    OMP_NUM_THREADS=1 python -m bench.fine_tuning [--epsilons inf 8] [--steps 16]

The text is the changelogs that Debian's packages install. A conversation asks what changed in a
version, and its author is the person who signed that entry. Each run has a process of its own, so
that the peak memory is that run's.
"""

import argparse
import gzip
import math
import multiprocessing
import os
import random
import re
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # which TRL's own trainer would send

import datasets
import peft
import torch
import transformers
import trl

# The package, the version, the first line of the first change, and who signed.
ENTRY = re.compile(r"^(\S+) \((\S+)\) .*\n\n  \* (.+)\n(?:(?! -- ).*\n)*? -- (.+?) <", re.M)


class Result(NamedTuple):
    before: float
    after: float
    epsilon: float
    records: float  # in a step, on average
    seconds: float  # of a step
    mebibytes: float


class Clock(transformers.TrainerCallback):
    """Times all steps, the first too. On a CPU it reads processor time."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times: list[float] = []
        self.on_step_end()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter() if torch.cuda.is_available() else time.process_time())


def conversations(folder: Path) -> list[list[dict[str, Any]]]:
    """Each author's, in a fixed random order."""
    texts = (gzip.decompress(file.read_bytes()) for file in folder.glob("*/changelog.Debian.gz"))
    entries = sorted({e for text in texts for e in ENTRY.findall(text.decode(errors="replace"))})
    if not entries:
        raise SystemExit(f"{folder} has no */changelog.Debian.gz; give --changelogs another folder")
    random.Random(0).shuffle(entries)
    found = defaultdict(list)
    for package, version, change, author in entries:
        turns = {
            "system": "Debian",
            "user": f"Changes in {package} {version}?",
            "assistant": change,
        }
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        found[author].append({"author": author, "messages": messages})
    return list(found.values())


def run(options: argparse.Namespace, epsilon: float) -> Result:
    people = conversations(options.changelogs)
    held_out = [record for own in people[::10] for record in own[:3]]
    del people[::10]
    each = sum(min(len(own), options.max_records) for own in people) / len(people)
    records, parts = options.batch_size * options.accumulation * each, options.accumulation
    kind, privacy, clock = trl.SFTTrainer, {}, Clock()
    if epsilon == math.inf:  # as many records in a step, as nearly as whole parts allow
        parts = round(parts * each)
        records = options.batch_size * parts
    else:
        from lsops.integrations.trl import PrivateSFTTrainer as kind

        privacy = {"target_epsilon": epsilon, "target_delta": 1e-5}
        privacy |= {"privacy_unit": "author", "max_records": options.max_records}
    with tempfile.TemporaryDirectory() as folder:
        args = trl.SFTConfig(
            folder,
            per_device_train_batch_size=options.batch_size,
            gradient_accumulation_steps=parts,
            max_steps=options.steps,
            learning_rate=options.lr[epsilon < math.inf],
            assistant_only_loss=True,
            activation_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_steps=4,
            disable_tqdm=True,
        )
        trainer = kind(
            options.model,
            args,
            train_dataset=datasets.Dataset.from_list([record for own in people for record in own]),
            eval_dataset=datasets.Dataset.from_list(held_out),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16),
            callbacks=[clock],
            **privacy,
        )
        print(
            f"{len(trainer.train_dataset)} records of {len(people)} people, {len(held_out)} apart"
        )
        before = trainer.evaluate()["eval_loss"]
        spent = trainer.train().metrics.get("epsilon", math.inf)
        after = trainer.evaluate()["eval_loss"]
    seconds = (clock.times[-1] - clock.times[0]) / options.steps
    return Result(before, after, spent, records, seconds, _peak_bytes() / 2**20)


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def run_apart(options: argparse.Namespace, epsilon: float) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, options, epsilon).result()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--changelogs", type=Path, default=Path("/usr/share/doc"))
    parser.add_argument(
        "--epsilons", nargs="+", type=float, default=[math.inf, 8.0], help="inf is TRL's trainer"
    )
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=16, help="on the device at once")
    parser.add_argument("--accumulation", type=int, default=3)
    parser.add_argument("--max-records", type=int, default=2)
    parser.add_argument(
        "--lr", type=float, nargs=2, default=[5e-3, 2e-2], metavar=("TRL", "PRIVATE")
    )
    options = parser.parse_args(argv)

    results = [run_apart(options, epsilon) for epsilon in options.epsilons]
    print("| epsilon | loss before | after | records a step | s a step | a record | peak MiB |")
    print("|---|---|---|---|---|---|---|")
    for each in results:
        ratio = each.seconds / each.records / (results[0].seconds / results[0].records)
        print(
            f"| {each.epsilon:.2f} | {each.before:.3f} | {each.after:.3f} | {each.records:.1f} | "
            f"{each.seconds:.3g} | {ratio:.2f}x | {each.mebibytes:.0f} |"
        )


if __name__ == "__main__":
    main()
