"""A private run in which example i's gradient is e_i, so a release counts each example's uses."""

import contextlib
import warnings

import torch
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader

from lsops import NoiseStream
from lsops.optim import LSSGD
from lsops.privacy import PrivacyEngine

MODES = ["one_pass", "hooks", "no_op"]


class Counting:
    """``copies`` hands the model a copy of each input, as a move to a GPU does."""

    def __init__(
        self, mode="one_pass", copies=False, size=60, batch=10, seed=0, loader=(), **options
    ):
        self.mode, self.copies, self.releases = mode, copies, []
        self.data = torch.eye(size)
        self.net = nn.Linear(size, 1, bias=False)
        self.engine = PrivacyEngine(accountant="rdp")
        self.inner = LSSGD(self.net.parameters(), 0.1, sigma=0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "poisson_sampling=False|the sampling rate is")
            self.model, self.optimizer, self.loader = self.engine.make_private(
                module=self.net,
                optimizer=self.inner,
                data_loader=DataLoader(self.data, batch, **dict(loader)),
                loss_reduction="sum",
                grad_sample_mode=mode,
                noise=None if seed is None else NoiseStream(seed),
                **{"noise_multiplier": 1.0, "max_grad_norm": 1.0, **options},
            )
        self.optimizer.attach_step_hook(self.note_release)

    def note_release(self, optimizer):
        self.releases.append(optimizer.params[0].summed_grad.flatten().round())

    def forward(self, x):
        return self.model(x.clone() if self.copies else x)

    def backward(self, x):
        self.forward(x).sum().backward()
        if self.mode == "no_op":
            weight = self.optimizer.params[0]
            weight.grad_sample = [*(getattr(weight, "grad_sample", None) or ()), x[:, None].clone()]

    def step(self, x):
        self.optimizer.zero_grad()
        self.backward(x)
        self.optimizer.step()

    def train(self, batches):
        for x in batches:
            self.step(x)

    def step_in_parts(self, parts):
        for index, part in enumerate(parts, 1):
            self.optimizer.signal_skip_step(index < len(parts))
            self.step(part)

    def split_loader(self, size=4):
        manager = BatchMemoryManager(
            data_loader=self.loader, max_physical_batch_size=size, optimizer=self.optimizer
        )
        return manager.__enter__()

    @property
    def most_uses(self):
        return max((int(release.max()) for release in self.releases), default=0)

    @property
    def doubts(self):
        return doubts(self.engine)


def doubts(engine):
    """What ``get_epsilon`` warns of. The steps are hidden from it, since only that is slow."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        engine.accountant.get_epsilon = lambda *args, **kwargs: 0.0
        engine.get_epsilon(1e-5)
        del engine.accountant.get_epsilon
    return [str(each.message) for each in seen if "does not hold" in str(each.message)]


@contextlib.contextmanager
def no_warnings():
    """Make errors of the warnings that lsops gives."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield


def ahead(batches, count=1):
    """The same batches, each fetched ``count`` turns before it is used."""
    waiting = []
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > count:
            yield waiting.pop(0)
    yield from waiting
