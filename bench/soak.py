"""A long private run, twice: straight through, and rebuilt from a checkpoint again and again.

    python bench/soak.py

It fails unless both seeded runs draw the same batches and end on the same bits and the same
account, and the process's memory stays flat.
"""

import argparse
import gc
import hashlib
import io
import resource
import sys
from collections.abc import Sequence

import torch
from opacus.schedulers import StepGradClip, StepNoise
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lsops

ALLOWED_GROWTH_MIB = 8


class Run:
    """Everything that a training script builds when it starts."""

    def __init__(self, steps: int) -> None:
        torch.manual_seed(0)
        inputs = torch.randn(400, 32)
        dataset = TensorDataset(inputs, inputs[:, :4].argmax(1))
        model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4))
        self.engine = lsops.privacy.PrivacyEngine(noise=lsops.NoiseStream(0))
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=lsops.optim.LSSGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.01),
            data_loader=DataLoader(dataset, batch_size=4),  # one batch in 56 is empty
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
        period = max(1, steps // 7)
        self.schedulers = {
            "noise_scheduler": StepNoise(self.optimizer, step_size=period, gamma=1.05),
            "grad_clip_scheduler": StepGradClip(self.optimizer, step_size=period, gamma=0.9),
        }
        self._batches = iter(self.loader)

    def step(self) -> bytes:
        """Train on the next batch, and return its inputs."""
        batch = next(self._batches, None)
        if batch is None:
            self._batches = iter(self.loader)
            batch = next(self._batches)
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(batch[0]), batch[1]).backward()
        self.optimizer.step()
        for scheduler in self.schedulers.values():
            scheduler.step()
        return batch[0].numpy().tobytes()

    def hand_over(self, successor: "Run") -> None:
        file = io.BytesIO()
        self.engine.save_checkpoint(
            path=file, module=self.model, optimizer=self.optimizer, **self.schedulers
        )
        file.seek(0)
        successor.engine.load_checkpoint(
            path=file, module=successor.model, optimizer=successor.optimizer, **successor.schedulers
        )


def peak_mib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def soak(steps: int, resume_every: int | None) -> tuple[dict[str, object], float]:
    """What the run ended on, and how far peak memory rose after its first tenth."""
    run, batches, settled = Run(steps), hashlib.sha256(), peak_mib()
    for done in range(1, steps + 1):
        batches.update(run.step())
        if resume_every and done % resume_every == 0:
            successor = Run(steps)
            run.hand_over(successor)
            run = successor
            gc.collect()  # a private model and its recorder refer to each other
        if done == steps // 10:
            settled = peak_mib()
    weights = nn.utils.parameters_to_vector(run.model.parameters()).detach()
    outcome = {
        "batches": batches.hexdigest()[:16],
        "weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16],
        "finite": bool(weights.isfinite().all()),
        "account": run.engine.accountant.history,
    }
    return outcome, peak_mib() - settled


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--resume-every", type=int, default=997, help="steps between resumes")
    args = parser.parse_args(argv)
    outcomes = []
    for name, resume_every in ("straight", None), ("resumed", args.resume_every):
        outcome, growth = soak(args.steps, resume_every)
        print(
            f"{name:8}  {args.steps} steps  batches {outcome['batches']}  "
            f"weights {outcome['weights']}  peak memory {growth:+.1f} MiB"
        )
        if growth > ALLOWED_GROWTH_MIB:
            sys.exit(f"memory grew by more than {ALLOWED_GROWTH_MIB} MiB")
        if not outcome["finite"]:
            sys.exit("the weights are not finite")
        outcomes.append(outcome)
    differences = [key for key in outcomes[0] if outcomes[0][key] != outcomes[1][key]]
    if differences:
        sys.exit(f"the resumed run differs in its {' and '.join(differences)}")


if __name__ == "__main__":
    main()
