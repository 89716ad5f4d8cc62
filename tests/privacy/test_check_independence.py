"""``check_independence`` passes sound losses, and says where the others mix examples."""

import random
import types

import pytest
import torch
from one_pass_support import Net, private
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from lsops.privacy import check_independence, sequence_cross_entropy


def network(middle=None):
    return nn.Sequential(nn.Linear(4, 6), middle or nn.Dropout(0.5), nn.Tanh(), nn.Linear(6, 3))


def batch():
    labels = torch.randint(3, (6, 5))
    labels[0, 1:], labels[2, 3:] = -100, -100
    return {"x": torch.randn(6, 5, 4), "y": labels, "names": list("abcdef")}


def sound(model, rows, **options):
    assert len(rows["names"]) == len(rows["x"])
    return sequence_cross_entropy(model(rows["x"]), rows["y"], **options)


@pytest.mark.parametrize("mode", [None, "hooks", "ghost", "ew", "one_pass"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_sound_loss_passes_and_nothing_is_changed(mode, reduction):
    model, rows = network() if mode is None else private(network(), mode).model, batch()
    state = torch.get_rng_state()
    assert check_independence(model, lambda *pair: sound(*pair, reduction=reduction), rows) is True
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None and vars(p).get("grad_sample") is None for p in model.parameters())


def test_attention_with_dropout_under_autocast_passes():
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), network())
    assert check_independence(model, torch.autocast("cpu", torch.bfloat16)(sound), batch())


def contrastive(model, rows):
    codes = model(rows["x"])
    return cross_entropy(codes[:, 0] @ codes[:, 1].T, torch.arange(len(codes)))


@pytest.mark.parametrize("mode", [None, "hooks", "one_pass"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda model, rows: cross_entropy(model(rows["x"]).mT, rows["y"]),
        lambda model, rows: cross_entropy(
            model(rows["x"])[:, 0], rows["y"][:, 0], torch.arange(1.0, 4)
        ),
        contrastive,
    ],
    ids=["token count", "class weights", "contrastive"],
)
def test_a_loss_that_mixes_examples_is_named(mode, loss):
    model = network() if mode is None else private(network(), mode).model
    with pytest.raises(ValueError, match="changes another's gradient, in the loss"):
        check_independence(model, loss, batch())


@pytest.mark.parametrize(
    "layer",
    [
        Net(lambda _, x: x - x.mean((0, 1)).detach()),
        Net(lambda m, x: m.norm(x[:, 0])[:, None] + x, norm=nn.BatchNorm1d(6)),
    ],
    ids=["detached statistics", "batch norm"],
)
def test_a_layer_that_mixes_examples_is_named(layer):
    with pytest.raises(ValueError, match=r"in or just before '1(\.norm)?' \("):
        check_independence(network(layer), sound, batch())
    assert not any(buffer.eq(0.1).any() for buffer in layer.buffers())


def test_the_reduction_can_be_required():
    with pytest.raises(ValueError, match="off the sum"):
        check_independence(network(), sound, batch(), loss_reduction="sum")


def test_what_cannot_be_checked_is_said():
    model = network()
    with pytest.raises(ValueError, match="at least two examples"):
        check_independence(model, sound, torch.ones(1, 4))
    with pytest.raises(TypeError, match="one number"):
        check_independence(model, lambda *pair: sound(*pair, reduction="none"), batch())
    with pytest.raises(TypeError, match="the model that it is given"):
        check_independence(model, lambda _, rows: sound(model, rows), batch())
    with pytest.raises(ValueError, match=r"'1' \(Net\) gives another result each time"):
        check_independence(network(Net(lambda _, x: x + random.random())), sound, batch())


def test_noise_that_each_example_draws_for_itself_passes():
    assert check_independence(network(Net(lambda _, x: x + torch.randn_like(x))), sound, batch())


def test_the_dropout_between_recurrent_layers_is_switched_off():
    model = nn.GRU(3, 3, num_layers=2, dropout=0.5, batch_first=True)
    assert check_independence(model, lambda model, x: model(x)[0].mean(), torch.randn(4, 2, 3))


def test_cudnn_s_tf32_raises_no_alarm_and_stays_on():
    def forward(m, x):
        is_coarse = torch.backends.cudnn.conv.fp32_precision == "tf32" and len(x) > 1
        return m.conv(x.bfloat16().float() if is_coarse else x).relu()  # as by another algorithm

    model = Net(forward, conv=nn.Conv1d(3, 8, 3))
    assert check_independence(model, lambda m, x: m(x).cos().mean(), 30 * torch.randn(6, 3, 9))
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("kind", [dict, types.SimpleNamespace])
def test_a_batch_that_refers_to_itself_is_named(kind):
    rows = kind(x=torch.randn(4, 3))
    (rows if kind is dict else vars(rows))["whole"] = rows
    with pytest.raises(ValueError, match="refers to itself"):
        check_independence(nn.Linear(3, 1), lambda model, rows: 0, rows)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_within_a_checkpoint_passes(is_reentrant):
    def forward(model, x):
        return checkpoint(model.inner, model.first(x), use_reentrant=is_reentrant)

    model = Net(forward, first=nn.Linear(4, 4), inner=network())
    assert check_independence(model, sound, batch())


def test_class_weights_fail_also_where_one_example_cannot_run():
    def loss(model, rows):
        return cross_entropy(model(rows[0]), rows[1].squeeze(), torch.tensor([1.0, 9.0]))

    rows = torch.randn(4, 4), torch.tensor([[0], [1], [0], [1]])
    with pytest.raises(ValueError, match="example"):
        check_independence(nn.Linear(4, 2), loss, rows)


def test_a_table_with_a_max_norm_stays_as_it_was():
    table = nn.Embedding(9, 4, max_norm=0.1)
    before = table.weight.clone()
    check_independence(table, lambda model, ids: model(ids).sum(), torch.arange(4))
    assert torch.equal(table.weight, before)
