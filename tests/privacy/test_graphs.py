"""PyTorch Geometric's batches and layers, and packed sequences that a collator makes."""

import pytest
import torch
from one_pass_support import Net, assert_refused, private, score, summed
from run_support import definition
from test_owned_rows import N, graphs, run_on, texts, with_offsets
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close

from conftest import needs_torchscript
from optional import require

pytestmark = pytest.mark.filterwarnings(
    "ignore:poisson_sampling=False", "ignore::DeprecationWarning"
)
D = 8


def assert_one_pass(model, records, loss, collate):
    assert not run_on(model, records, loss, collate)
    assert not run_on(model, records, loss, collate, [0, 1, 1, 2, 3, 3], part_size=4)
    expected = definition(model, records, loss, 1.0, collate)
    run = private(model, data=records, batch=N, poisson_sampling=False, collate=collate)
    loss(run.model, next(iter(run.loader))).mean().backward()
    run.optimizer.step()
    assert_close(summed(run), expected)


def assert_caught(model, records, loss, collate):
    assert run_on(model, records, loss, collate)
    run = private(model, data=records, batch=N, poisson_sampling=False, collate=collate)
    batch = next(iter(run.loader))
    assert_refused(run, lambda: loss(run.model, batch).mean().backward(), r"test_graphs\.py:\d+")


def geometric(layer="GCNConv", pool=lambda gnn, h, data: gnn.global_mean_pool(h, data.batch)):
    """A model that takes a ``Batch``, with its records, loss and collator."""
    gnn, kinds = require("torch_geometric.nn"), require("torch_geometric.data")
    sizes = (nn.Linear(D, D),) if layer == "GINConv" else (D, D)

    def forward(m, data):
        return m.head(pool(gnn, m.conv(m.first(data.x), data.edge_index).tanh(), data))

    def loss(model, data):
        return nn.functional.cross_entropy(model(data.to("cpu")), data.y, reduction="none")

    layers = {
        "first": nn.Linear(3, D),
        "conv": getattr(gnn, layer)(*sizes),
        "head": nn.Linear(D, 2),
    }
    records = [kinds.Data(x, edges, y=torch.tensor([len(x) % 2])) for x, edges in graphs()]
    return Net(forward, **layers).double(), records, loss, kinds.Batch.from_data_list


def sums(gnn, h, data):
    return gnn.global_add_pool(h, data.batch, data.num_graphs)


POOLS = {
    "a maximum": lambda gnn, h, data: gnn.global_max_pool(h, data.batch, len(data)),
    "bincount": lambda gnn, h, data: sums(gnn, h, data) / data.batch.bincount()[:, None],
    "diff": lambda gnn, h, data: sums(gnn, h, data) / data.ptr.diff()[:, None],
    "slices": lambda gnn, h, data: sums(gnn, h, data) / (data.ptr[1:] - data.ptr[:-1])[:, None],
    "degrees": lambda gnn, h, data: sums(
        gnn, h * data.edge_index[0].bincount(minlength=len(h))[:, None], data
    ),
    "segments": lambda gnn, h, data: torch.segment_reduce(h, "mean", offsets=data.ptr),
    "a norm for each graph": lambda gnn, h, data: sums(
        gnn, gnn.LayerNorm(D, affine=False)(h, data.batch).square(), data
    ),
}
MIXING = {
    "the number of graphs": lambda gnn, h, data: sums(gnn, h, data) / data.num_graphs,
    "the number of nodes": lambda gnn, h, data: sums(gnn, h, data) / data.num_nodes,
    "starts as values": lambda gnn, h, data: sums(gnn, h, data) * data.ptr[1:, None],
    "others' sizes": lambda gnn, h, data: sums(gnn, h, data) * data.ptr.flip(0).diff()[:, None],
    "counts of values": lambda gnn, h, data: (
        sums(gnn, h, data) * (data.y * 0).bincount(minlength=len(data))[:, None]
    ),
    "shifted segments": lambda gnn, h, data: torch.segment_reduce(
        h, "sum", lengths=data.ptr.diff().roll(1)
    ),
    "a norm over all nodes": lambda gnn, h, data: sums(
        gnn, gnn.LayerNorm(D, affine=False)(h), data
    ),
}
LAYERS = "SAGEConv GATConv GATv2Conv GINConv GraphConv TransformerConv TAGConv ResGatedGraphConv"


@needs_torchscript
@pytest.mark.slow
@pytest.mark.parametrize("layer", ["GCNConv", *LAYERS.split()])
def test_layers_take_one_pass(layer):
    assert_one_pass(*geometric(layer))


@needs_torchscript
@pytest.mark.slow
@pytest.mark.parametrize("name", POOLS)
def test_pools_take_one_pass(name):
    assert_one_pass(*geometric(pool=POOLS[name]))


@needs_torchscript
@pytest.mark.slow
@pytest.mark.parametrize("name", MIXING)
def test_a_pool_that_mixes_graphs_is_caught(name):
    assert_caught(*geometric(pool=MIXING[name]))


@pytest.mark.parametrize("shift", [0, 1])
def test_the_lengths_of_bags(shift):
    def forward(m, ids, offsets):
        lengths = torch.cat([offsets, torch.tensor([len(ids)])]).diff().roll(shift, 0)
        lengths = lengths if shift else offsets.diff(append=torch.tensor([len(ids)]))
        return m.bag(ids, offsets) / (1 + lengths[:, None])

    model = Net(forward, bag=nn.EmbeddingBag(50, D, mode="sum")).double()
    check = assert_caught if shift else assert_one_pass
    check(model, texts(), lambda model, batch: score(model(*batch)), with_offsets)


@needs_torchscript
@pytest.mark.parametrize("kept", [0, 1])
def test_a_first_batch_whose_later_graphs_have_no_edges(kept):
    model, records, loss, collate = geometric("SAGEConv")
    for record in records[kept:]:
        record.edge_index = record.edge_index[:, :0]
    assert_one_pass(model, records, loss, collate)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_tagger_whose_longest_sequence_gives_the_length(is_sorted):
    def forward(m, ids, lengths):
        packed = rnn.pack_padded_sequence(m.words(ids), lengths, True, is_sorted)
        return m.head(rnn.pad_packed_sequence(m.gru(packed)[0], batch_first=True)[0])

    def collate(rows):
        rows = sorted(rows, key=len, reverse=True) if is_sorted else rows
        return rnn.pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])

    def loss(model, batch):
        losses = nn.functional.cross_entropy(model(*batch).mT, batch[0], reduction="none")
        return (losses * (batch[0] > 0)).sum(1)

    layers = {"words": nn.Embedding(50, D), "gru": nn.GRU(D, D), "head": nn.Linear(D, 50)}
    records = [torch.randint(1, 50, (length,)) for length in (3, 1, 5, 7, 2, 3)]
    assert not run_on(Net(forward, **layers).double(), records, loss, collate)


def recurrent(pool):
    def forward(m, packed):
        return m.head(pool(*m.gru(packed._replace(data=m.words(packed.data)))))

    layers = {"words": nn.Embedding(50, D), "gru": nn.GRU(D, D), "head": nn.Linear(D, 2)}
    records = [(torch.randint(50, (length,)), length / 3) for length in (3, 1, 5, 7, 2, 3)]

    def collate(records):
        ids, labels = zip(*records, strict=True)
        return rnn.pack_sequence(ids, enforce_sorted=False), torch.tensor(labels)

    return Net(forward, **layers).double(), records, lambda m, b: score(m(b[0])) * b[1], collate


def test_a_packed_sequence_from_the_collator():
    assert_one_pass(*recurrent(lambda out, state: state[0]))


def test_a_mean_over_the_collator_s_longest_sequence_is_caught():
    assert_caught(*recurrent(lambda out, state: rnn.pad_packed_sequence(out)[0].mean(0)))
