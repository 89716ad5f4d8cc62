"""Batches, models and optimizers of the unusual kinds that scripts have."""

import dataclasses
import enum
import functools
import io
from collections import UserDict
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from run_support import as_a_whole, classify, definition, each, flat, mlp, one_step, start, table
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate


@dataclasses.dataclass
class Derived:
    x: torch.Tensor
    y: torch.Tensor

    def __post_init__(self):
        self.mask = self.x > 0


class Mirror(dict):
    def __init__(self, *items, **named):
        super().__init__(*items, **named)
        self.__dict__ = self


class Stored(MutableMapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def with_mask(kind):
    def make(x, y):
        batch = kind(x=x, y=y)
        batch.mask = x > 0
        return batch

    return make


BATCHES = {
    "a dataclass": Derived,
    "a dict": with_mask(type("Named", (dict,), {})),
    "a dict whose items are its attributes": with_mask(Mirror),
    "a UserDict": with_mask(UserDict),
    "a mapping with a dict inside": with_mask(Stored),
}


@pytest.mark.parametrize("name", BATCHES)
def test_each_unit_has_its_own_attributes_of_a_batch(name):
    def collate(records):
        return BATCHES[name](*default_collate(records))

    def loss(model, batch):
        x, y = (batch.x, batch.y) if name == "a dataclass" else (batch["x"], batch["y"])
        return each(model(x * batch.mask), y)

    model, data = mlp(), table()
    found = one_step(model, data, loss, 0.1, collate)
    assert (found.total - definition(model, data, loss, 0.1, collate)).norm() < 1e-9
    assert not found.warnings


def test_default_collation_gives_no_unit_the_first_record_s_attributes():
    def loss(model, batch):
        return each(model(batch["x"] * batch.mask), batch["y"])

    model, data = mlp(), [BATCHES["a dict"](*record) for record in table()]
    found = one_step(model, data, loss, 0.1)
    assert (found.total - definition(model, data, loss, 0.1)).norm() < 1e-9


class MovedInPlace:
    def __init__(self, records):
        self.pair = default_collate(records)

    def to(self, device):
        self.pair = [tensor.to(device) for tensor in self.pair]

    def __iter__(self):
        return iter(self.pair)


@pytest.mark.parametrize(
    "collate", [lambda records: map(torch.stack, zip(*records, strict=True)), MovedInPlace]
)
def test_a_batch_that_is_an_iterator_or_moves_in_place(collate):
    def loss(model, batch):
        return classify(model, [*batch]).mean()

    model, data = mlp(), table()
    found = one_step(model, data, loss, 0.1, collate)
    assert (found.total - definition(model, data, loss, 0.1, collate)).norm() < 1e-9


class Shadowing(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.modules, self.buffers = list(layers), []

    def parameters(self):
        return super().parameters()


@pytest.mark.parametrize("is_scalar", [False, True])
@pytest.mark.parametrize(
    "wrap", [Shadowing, lambda inner: torch.compile(inner, backend="eager", fullgraph=True)]
)
def test_a_model_that_shadows_torch_s_names_or_is_one_compiled_graph(wrap, is_scalar):
    def loss(model, batch):
        return classify(model, batch).mean() if is_scalar else classify(model, batch)

    inner, data = mlp(), table()
    found = one_step(nn.Sequential(wrap(inner)), data, loss, 0.1)
    assert (found.total - definition(inner, data, loss, 0.1)).norm() < 1e-9
    told = [text for text in found.warnings if "slower on Python 3.13.0" not in text]  # torch's
    assert len(told) == is_scalar


class Versioned(nn.Linear):
    """As torch's quantized layers do, it reads a state by its version."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_checkpoint_keeps_the_versions_of_layers():
    (run, model, _), (other, twin, _) = (start(mlp(Versioned(24, 24))) for _ in range(2))
    run.save(file := io.BytesIO())
    file.seek(0)
    other.load(file)
    assert torch.equal(flat(twin), flat(model))


def test_complex_weights_and_a_half_made_optimizer_get_a_cure():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, params, lr):
            self.param_groups = torch.optim.SGD(params, lr).param_groups

    with pytest.raises(TypeError, match=r"shape \(3, 6\) is torch.complex64.*view_as_real"):
        start(nn.Linear(6, 3, dtype=torch.complex64))
    with pytest.raises(TypeError, match=r"Wrapper has not called Optimizer\.__init__"):
        start(optimizer=Wrapper)


def test_labels_that_are_wide_unsigned_numbers():
    def loss(model, batch):
        return classify(model, (batch[0], batch[1].long()))

    model, data = mlp(), table()
    found = one_step(model, TensorDataset(data[:][0], data[:][1].to(torch.uint16)), loss, 0.1)
    assert (found.total - definition(model, data, loss, 0.1)).norm() < 1e-9


def stack_into(memory, records):
    columns = zip(*records, strict=True)
    return [torch.stack(c, out=m[: len(c)]) for c, m in zip(columns, memory, strict=True)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loss", [classify, as_a_whole])
def test_a_collator_that_reuses_its_memory(loss, workers):
    collate = functools.partial(stack_into, [tensor.clone() for tensor in table()[:]])
    model, data = mlp(), table()
    found = one_step(model, data, loss, 1, collate, num_workers=workers)
    torch.testing.assert_close(found.total, definition(model, data, loss, 1))


class Kind(enum.Enum):
    PLAIN, DOUBLE = 1, 2


@pytest.mark.parametrize(
    ("tag", "is_double"),
    [
        (lambda y: Kind.DOUBLE, lambda tag: tag is Kind.DOUBLE),
        (lambda y: Kind.DOUBLE if y[0] else Kind.PLAIN, lambda tag: tag is Kind.DOUBLE),
        (lambda y: ["rare"] if y[0] else None, lambda tag: tag is None),
        (lambda y: ("rare",), lambda tag: tag in {("rare",)}),
    ],
)
def test_a_branch_by_the_identity_or_the_hash_of_a_batch_s_value(tag, is_double):
    def collate(records):
        x, y = default_collate(records)
        return x, y, tag(y)

    def loss(model, batch):
        return classify(model, batch) * (1 + is_double(batch[2]))

    model, data = mlp(), table()
    found = one_step(model, data, loss, 100, collate)
    torch.testing.assert_close(found.total, definition(model, data, loss, 100, collate))


@pytest.mark.parametrize(
    "indices",
    [np.arange(8, dtype=np.uint32), np.arange(8)[::-1], torch.arange(-3, 5, dtype=torch.int16)],
)
def test_a_subset_by_any_kind_of_index(indices):
    model, data = mlp(), Subset(table(), indices)
    found = one_step(model, data, classify, 1)
    torch.testing.assert_close(found.total, definition(model, data, classify, 1))


def test_a_subset_s_index_does_not_wrap_around():
    with pytest.raises(IndexError):
        one_step(mlp(), Subset(table(), [0, 1, 12, 2, 3]), classify, 1)


def test_a_group_norm_on_channels_that_come_last_and_need_no_gradient():
    images = torch.randn(6, 5, 5, 4, dtype=torch.float64)
    model, data = nn.GroupNorm(2, 4).double(), TensorDataset(images)

    def loss(model, batch, layout=torch.channels_last):
        x = batch[0].permute(0, 3, 1, 2).contiguous(memory_format=layout)
        return model(x).tanh().mean((1, 2, 3))

    expected = definition(model, data, lambda m, b: loss(m, b, torch.contiguous_format), 1)
    torch.testing.assert_close(one_step(model, data, loss, 1).total, expected)
