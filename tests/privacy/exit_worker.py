"""Two ranks that end at the worst moment: a gloo thread needs the GIL to free a tensor."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import lsops.privacy

if __name__ == "__main__":
    torch.set_num_threads(1)
    child = os.fork()  # a process of multiprocessing's would skip the interpreter's shutdown
    store = Path(sys.argv[1]).as_uri()
    distributed.init_process_group("gloo", store, world_size=2, rank=int(child == 0))
    model = DistributedDataParallel(torch.nn.Linear(3, 1))
    private = lsops.privacy.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(TensorDataset(torch.ones(8, 3)), 4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    if child:
        time.sleep(0.2)  # so that the child lets go of its tensor before the sum is done
        distributed.all_reduce(torch.ones(1))
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    sys.setswitchinterval(1.0)
    distributed.all_reduce(torch.ones(1), async_op=True)
    deadline = time.monotonic() + 0.6
    while time.monotonic() < deadline:  # holds the GIL
        pass
