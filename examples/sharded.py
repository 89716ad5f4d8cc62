"""Private training of a model that FSDP shards. It resumes, on any number of processes.

torchrun --standalone --nproc-per-node 2 examples/sharded.py run.pt --stop-after 1
torchrun --standalone --nproc-per-node 3 examples/sharded.py run.pt
"""

import argparse
import itertools
import sys
from pathlib import Path

import torch.distributed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lsops

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.support import data
from examples.support.training import DELTA, accuracy, loss

EPOCHS = 3


def sharded_network() -> nn.Module:
    torch.manual_seed(0)  # each rank keeps its rows of the same initial weights
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.Tanh(), nn.Linear(32, 10))
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for unit in network[1], network[3], network:  # the layers, and then the whole
        fully_shard(unit, mesh=mesh)
    return network


def main(checkpoint: Path, stop_after: int = EPOCHS) -> None:
    mnist = data.load()
    network = sharded_network()
    # No smoothing: it did not help fully connected networks; see docs/choosing-sigma.md.
    optimizer = lsops.optim.LSSGD(network.parameters(), lr=2.0, momentum=0.5, sigma=0.0)
    # Every rank gets the whole data set, and the batch size of all processes together.
    plan = lsops.privacy.Plan(epsilon=2.0, delta=DELTA, batch_size=250, epochs=EPOCHS)
    run = lsops.privacy.PrivateRun(network, optimizer, mnist.train.dataset(), loss, plan)
    if checkpoint.exists():
        run.load(checkpoint)
    per_epoch = len(run) // EPOCHS
    for step in itertools.islice(run, max(stop_after * per_epoch - run.steps, 0)):
        if step % per_epoch == 0:
            run.save(checkpoint)
    score = accuracy(network, mnist.test)  # every rank takes part in every forward pass
    if torch.distributed.get_rank() == 0:
        print(f"accuracy {score:.1f}%, epsilon {run.report().epsilon:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="a file that all processes can reach")
    parser.add_argument("--stop-after", type=int, default=EPOCHS, help="this many epochs")
    arguments = parser.parse_args()
    torch.distributed.init_process_group("gloo")
    try:
        main(arguments.checkpoint, arguments.stop_after)
    finally:
        torch.distributed.destroy_process_group()
