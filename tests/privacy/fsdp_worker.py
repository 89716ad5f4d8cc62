"""The ranks of test_fsdp.py: ``fsdp_worker.py DIRECTORY``.

Importing takes longer than most cases do, so this process imports once, and forks each group.
"""

import contextlib
import io
import multiprocessing
import signal
import sys
from datetime import timedelta
from pathlib import Path

import fsdp_private
import fsdp_resuming
import fsdp_smoothing
import fsdp_support
import torch
from torch import distributed

from examples import sharded


def example(directory, **options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        sharded.main(directory / "example", **options)
    return output.getvalue()


def three(directory):
    return {
        "smoothing": fsdp_smoothing.run(),
        "private": fsdp_private.run(),
        "resuming": fsdp_resuming.first(directory),
        "example": example(directory, stop_after=1),
    }


def two(directory):
    return {
        "smoothing": fsdp_smoothing.run(),
        "private": fsdp_private.run(),
        "resuming": fsdp_resuming.second(directory),
        "head": fsdp_private.after_a_head_of_one_row(directory),
        "example": example(directory),
    }


def run_rank(job, rank, size, directory):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    store = f"file://{directory}/{job.__name__}.store"
    distributed.init_process_group("gloo", store, timedelta(minutes=30), size, rank)
    torch.save(job(directory), directory / f"{job.__name__}.{rank}.pt")
    if job is not fsdp_resuming.die:
        distributed.barrier()


def launch(job, size, directory):
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=run_rank, args=(job, rank, size, directory), daemon=True)
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [rank.exitcode for rank in ranks]


def main(directory):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which also ends the ranks
    fsdp_support.build(fsdp_support.Llama)
    mnist = sharded.data.load()
    sharded.data.load = lambda: mnist
    assert launch(three, 3, directory) == [0, 0, 0]
    assert launch(fsdp_resuming.die, 3, directory) == [0, 0, -9]
    assert launch(two, 2, directory) == [0, 0]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
