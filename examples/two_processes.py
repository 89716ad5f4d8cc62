"""Private training on several processes, each of which samples from its own share of the data.

torchrun --standalone --nproc-per-node 2 examples/two_processes.py
"""

import sys
from pathlib import Path

import torch.distributed
from torch.nn.parallel import DistributedDataParallel

import lsops

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.support import data, models
from examples.support.training import DELTA, accuracy, loss


def main() -> None:
    mnist = data.load()
    network = models.logistic()
    replica = DistributedDataParallel(network)
    # A linear model on digits is where smoothing helps; see docs/choosing-sigma.md.
    optimizer = lsops.optim.LSSGD(replica.parameters(), lr=4.0, sigma=1.0)
    # Every rank gets the whole data set, and the batch size of all processes together.
    plan = lsops.privacy.Plan(epsilon=2.0, delta=DELTA, batch_size=250, epochs=3)
    run = lsops.privacy.PrivateRun(replica, optimizer, mnist.train.dataset(), loss, plan)
    for _ in run:
        pass
    if torch.distributed.get_rank() == 0:
        score = accuracy(network, mnist.test)
        print(f"accuracy {score:.1f}%, epsilon {run.report().epsilon:.3f}")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    try:
        main()
    finally:
        torch.distributed.destroy_process_group()
