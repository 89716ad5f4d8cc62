"""Rows that each have an owner are clipped exactly, and any that mix examples are caught."""

import sys

import pytest
import torch
from one_pass_support import Net, assert_exact, assert_refused, private, score, summed
from run_support import definition, one_step
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from optional import require

pytestmark = pytest.mark.filterwarnings("ignore:poisson_sampling=False")
N, T, D, EXPERTS, CHOICES = 6, 6, 24, 6, 2  # some sizes agree, which must decide nothing


def network(middle):
    """``middle(model, h)`` takes and returns (examples, tokens, features)."""
    return Net(
        lambda m, x: m.last(middle(m, m.first(x).tanh())),
        first=nn.Linear(3, D),
        router=nn.Linear(D, EXPERTS),
        experts=nn.ModuleList(nn.Linear(D, D) for _ in range(EXPERTS)),
        stack=torch.randn(EXPERTS, D, D) / D**0.5,
        biases=torch.randn(EXPERTS, D),
        norm=nn.LayerNorm(D),
        table=nn.Embedding(D, D),
        lstm=nn.LSTM(D, D // 2, 2, batch_first=True, bidirectional=True),
        last=nn.Linear(D, 2),
    ).double()


def routed(m, h):
    tokens = h.flatten(0, 1)
    return tokens, *m.router(tokens).softmax(-1).topk(CHOICES)


def by_places(m, h, limit=None, expert=lambda m, e, x: m.experts[e](x)):
    tokens, gates, choices = routed(m, h)
    out = torch.zeros(tokens.shape, dtype=h.dtype, device=h.device)
    for e in range(EXPERTS):
        rows, ranks = torch.where(choices == e)
        if limit is not None:
            rows, ranks = rows[:limit], ranks[:limit]
        if rows.numel():
            out.index_add_(0, rows, expert(m, e, tokens[rows]) * gates[rows, ranks, None])
    return out.view_as(h)


def by_masks(m, h):
    out, choices = torch.zeros_like(h), m.router(h).topk(CHOICES).indices
    for e, expert in enumerate(m.experts):
        if (mask := choices == e).any():
            out[mask.any(-1)] += expert(h[mask.any(-1)])
    return out


def by_counts(m, h):
    tokens, gates, choices = routed(m, h)
    out, counts = torch.zeros_like(tokens), choices.flatten().bincount(minlength=EXPERTS).tolist()
    for e, count in enumerate(counts):
        if count:
            rows, ranks = torch.where(choices == e)
            out[rows] += m.experts[e](tokens[rows]) * gates[rows, ranks, None]
    return out.view_as(h)


def among(m, h, experts, is_skipped=lambda rows: False):
    out, choices = torch.zeros_like(h), m.router(h).argmax(-1)
    for e in experts:
        if not is_skipped(rows := h[choices == e]):
            out[choices == e] = m.experts[e](rows)
    return out


def by_those_in_use(m, h, is_counted=False):
    out, choices, count = torch.zeros_like(h), m.router(h).argmax(-1), 0
    for (e,) in (F.one_hot(choices, EXPERTS).sum((0, 1)) > 0).nonzero():
        out[choices == e] = m.experts[e](h[choices == e])
        count += is_counted
    return out * max(count, 1)


def skipping(is_skipped):
    return lambda m, h: among(m, h, range(EXPERTS), is_skipped)


def with_shapes(m, rows):
    count, width = rows.shape
    *outer, _ = rows.size()
    assert count % 1 == 0
    blank = torch.zeros(len(rows), width).to(rows) + rows.new_ones((*outer, 1))
    return rows.reshape(count, 2, -1).flip(1).view(rows.shape[:-1] + (width,)) / width + blank  # noqa: RUF005


def by_sums(m, h):
    out, choices = torch.zeros_like(h), m.router(h).argmax(-1)
    for e, expert in enumerate(m.experts):
        count = (mask := choices == e).sum().item()
        if count == 0:
            continue
        out[mask] = expert(h[mask])
    return out


def without_tests(m, h):
    out, choices = torch.empty_like(h), m.router(h).argmax(-1)
    for e, expert in enumerate(m.experts):
        out[choices == e] = m.norm(expert(h[choices == e])) * m.biases[e]
    return out


def by_sorting(m, h, product):
    tokens, gates, choices = routed(m, h)
    keys, order = choices.flatten().sort()
    rows = product(m, tokens[order // CHOICES], keys.bincount(minlength=EXPERTS)) + m.biases[keys]
    return (rows[order.argsort()].view(-1, CHOICES, D) * gates[..., None]).sum(1).view_as(h)


def split(m, rows, counts):
    return torch.cat([run @ m.stack[e] for e, run in enumerate(rows.split(counts.tolist()))])


def grouped(m, rows, counts):
    require("transformers.integrations.moe")  # whose operator, unlike torch's, has float64
    return torch.ops.transformers.grouped_mm_fallback(rows, m.stack.mT, counts.cumsum(0).int())


def every_expert(m, h):
    tokens = h.flatten(0, 1)
    each = torch.bmm(tokens.repeat(EXPERTS, 1).view(EXPERTS, -1, D), m.stack)
    return (each * m.router(tokens).T[..., None]).sum(0).view_as(h)


def on_picked(function, least=0.0):
    def middle(m, h):
        mask = h[..., 0] > least
        return h.masked_scatter(mask[..., None], function(m, h[mask]))

    return middle


def pooled(m, h, reduce="mean"):
    examples, places = (h[..., 0] > 0).nonzero(as_tuple=True)
    rows, index = m.norm(h[examples, places]), examples[:, None].expand(-1, D)
    return h + h.new_zeros(len(h), D).scatter_reduce(0, index, rows, reduce)[:, None]


def added(owners):
    def middle(m, h):
        mask = h[..., 0] > 0
        return h + h.new_zeros(len(h), D).index_add(0, owners(mask), m.norm(h[mask]))[:, None]

    return middle


def numbered(mask, step=1):
    return (torch.arange(len(mask), device=mask.device) // step)[:, None].expand_as(mask)[mask]


def tied(m, h):
    h = h + m.table(h.argmax(-1))
    return on_picked(lambda m, rows: F.linear(rows, m.table.weight))(m, h)


def in_chunks(m, h, work=lambda place, chunk, gates: chunk.sin() * gates, order=1):
    tokens = h.flatten(0, 1)
    pairs = zip(tokens.split(4), tokens[:, :1].split(4), strict=True)
    return torch.cat([work(k, *pair) for k, pair in enumerate(pairs)][::order]).view_as(h)


def recurrent(m, h, total_length=T):
    lengths = 1 + (h[:, 1:, 0] > 0).sum(1)
    packed = rnn.pack_padded_sequence(h, lengths.cpu(), True, enforce_sorted=False)
    out, (state, _) = m.lstm(packed)
    out = rnn.pad_packed_sequence(out, True, total_length=total_length)[0]
    return out.mean(1, keepdim=True) + torch.cat([*state[-2:]], -1)[:, None] + h


def transcribed(m, h, order=lambda lengths: lengths):
    labels, mask = 1 + h[:, :3].argmax(-1) % 3, h[:, :3, 0] > 0
    scores, lengths = h.log_softmax(-1).transpose(0, 1), torch.full((len(h),), T, device=h.device)
    losses = F.ctc_loss(scores, labels[mask], lengths, order(mask.sum(1)), reduction="none")
    return h + losses[:, None, None] / 10


def bags(m, h, mode="sum", **options):
    return h + F.embedding_bag(h.argmax(-1), m.table.weight, mode=mode, **options)[:, None]


def folded(m, h, order=lambda rows: rows):
    tokens = h.flatten(0, 1)
    return h + tokens[order(torch.arange(len(tokens), device=h.device)), tokens.argmax(1)].view(
        -1, T, 1
    )


def solved(m, h):
    return torch.linalg.solve_triangular(h[..., :T] + 3 * torch.eye(T).to(h), h, upper=True)


def ranked(m, h, sequences=lambda h: h):
    return h * torch.searchsorted(sequences(h[..., 0].sort().values), h[..., 1].clone())[..., None]


@torch.library.custom_op("flash_attn::_flash_attn_varlen_forward", mutates_args=())
def varlen_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for FlashAttention's operator, which needs a GPU."""
    runs = [
        torch.bucketize(torch.arange(len(q)).to(ends), ends, right=True) for ends in (ours, theirs)
    ]
    scores = torch.einsum("qhd,khd->hqk", q, k).where(runs[0][:, None] == runs[1], -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).clone(), scores.logsumexp(-1)


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).clone(), scores.logsumexp(-1)


def attending(m, h, dim=0):
    rows = h.detach().unflatten(2, (2, -1)).movedim(0, dim)
    return h * attention(rows, rows, rows)[0].movedim(dim, 0).flatten(2)


def unpadded_attention(m, h, join=lambda starts: starts):
    mask = h[..., 0] > -0.2
    places, starts = mask.flatten().nonzero().flatten(), F.pad(mask.sum(1).cumsum(0), (1, 0))
    rows, out = h.detach().view(-1, 2, D // 2)[places], h.new_zeros(len(h) * T, 2, D // 2)
    out[places] = varlen_attention(rows, rows, rows, join(starts), join(starts))[0]
    return h * out.view_as(h)


SOUND = {
    "experts by places": by_places,
    "experts by masks": by_masks,
    "experts by counts": by_counts,
    "a loop over the experts in use": by_those_in_use,
    "a list of the experts in use": lambda m, h: among(
        m, h, m.router(h).argmax(-1).unique().tolist()
    ),
    "a checkpointed loop over unique experts": lambda m, h: checkpoint(
        lambda h: among(m, h, m.router(h).argmax(-1).unique()), h, use_reentrant=False
    ),
    "experts by sums": by_sums,
    "a test for no rows": skipping(lambda rows: len(rows) == 0),
    "counts as shapes": on_picked(with_shapes),
    "lengths in a list": lambda m, h: (
        h
        + m.lstm(rnn.pack_padded_sequence(h, (1 + (h[:, 1:, 0] > 0).sum(1)).tolist(), True, False))[
            1
        ][0][-1].repeat(1, 2)[:, None]
    ),
    "experts that get no token": without_tests,
    "a stack of experts": lambda m, h: by_places(
        m, h, expert=lambda m, e, x: F.linear(x, m.stack[e], m.biases[e])
    ),
    "experts that join features": lambda m, h: by_places(
        m, h, expert=lambda m, e, x: m.experts[e](torch.cat(x.chunk(2, -1)[::-1], -1))
    ),
    "checkpointed experts": lambda m, h: checkpoint(by_places, m, h, use_reentrant=False),
    "sorted and split": lambda m, h: by_sorting(m, h, split),
    "sorted and grouped": lambda m, h: by_sorting(m, h, grouped),
    "every expert": every_expert,
    "masked_scatter": on_picked(lambda m, rows: m.norm(m.experts[0](rows))),
    "no rows at all": on_picked(lambda m, rows: m.norm(m.experts[0](rows)), least=2),
    "one layer on all rows and on some": lambda m, h: on_picked(lambda m, x: m.experts[0](x))(
        m, m.experts[0](h)
    ),
    "a value of parameters for each row": on_picked(
        lambda m, rows: rows + m.table(torch.zeros(len(rows), dtype=torch.long, device=rows.device))
    ),
    "a tied table": tied,
    "a sum by a column of places": added(lambda mask: mask.nonzero()[:, 0]),
    "a sum by the examples' numbers": added(numbered),
    "a mean for each example": pooled,
    "a maximum for each example": lambda m, h: pooled(m, h, "amax"),
    "sorted and put back": lambda m, h: m.norm(h[order := h[:, 0, 0].argsort()])[order.argsort()],
    "chunks": in_chunks,
    "a list of examples": lambda m, h: torch.stack(list(h)),
    "a packed sequence": recurrent,
    "joined targets": transcribed,
    "bags": bags,
    "means of bags": lambda m, h: bags(m, h, "mean", padding_idx=3),
    "maxima of bags": lambda m, h: bags(m, h, "max"),
    "weighted bags": lambda m, h: bags(m, h, per_sample_weights=h[..., 1]),
    "folded rows": folded,
    "entries of a table, for picked rows": on_picked(
        lambda m, rows: rows * m.biases[0][rows.argmax(-1)][:, None]
    ),
    "distances to prototypes": lambda m, h: h * torch.cdist(h, m.biases).mean(-1, keepdim=True),
    "examples as channels": lambda m, h: F.interpolate(h[None], (T, 2 * D))[0, ..., ::2],
    "triangular systems": solved,
    "ranks": ranked,
    "diagonals": lambda m, h: torch.diag_embed(h[..., 0]) @ h,
    "attention": attending,
    "attention without padding": unpadded_attention,
}


def balanced(m, h):
    choices = m.router(h).argmax(-1)
    shares = F.one_hot(choices, EXPERTS).to(h).mean((0, 1))
    return by_places(m, h) + (m.router(h).softmax(-1) * shares).sum(-1, keepdim=True)


def experts_choose(m, h):
    tokens = h.flatten(0, 1)
    rows = m.router(tokens)[:, 0].topk(len(tokens) // 2).indices
    return tokens.index_add(0, rows, m.experts[0](tokens[rows])).view_as(h)


def capped(m, rows, counts):
    return grouped(m, rows, torch.cat([counts[:1] // 2, counts[1:-1], counts[-1:] + len(rows)]))


def on_places(function):
    def middle(m, h):
        tokens = h.flatten(0, 1)
        (rows,) = torch.where(tokens[:, 0] > 0)
        return function(tokens, rows).view_as(h)

    return middle


def in_use(m, h):
    used = (F.one_hot(h[:, 0].argmax(-1), D).sum(0) > 0).nonzero()
    return h * used.sum()


def over_the_classes_present(m, h):
    terms, choices = [], h[:, 0].argmax(-1)
    for choice in range(D):
        if (mask := choices == choice).any():
            terms.append(torch.zeros_like(h).index_put((mask,), h[mask]))
    return torch.stack(terms).mean(0)


class Kernel(torch.autograd.Function):
    """Centres the batch where torch cannot see it, as a Triton kernel could."""

    @staticmethod
    def forward(ctx, x):
        out = x.clone()
        out.data_ptr()
        with torch._C.DisableTorchFunction():
            out -= x.mean(0)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad


MIXING = {
    "a capacity": lambda m, h: by_places(m, h, limit=4),
    "a capacity that is not reached": lambda m, h: by_places(m, h, limit=1000),
    "a capacity in a grouped product": lambda m, h: by_sorting(m, h, capped),
    "equal runs": lambda m, h: by_sorting(m, h, lambda m, x, n: split(m, x, n * 0 + len(x) // 6)),
    "a balancing term": balanced,
    "experts that choose their tokens": experts_choose,
    "counts as weights": lambda m, h: by_places(m, h) * (h[..., 0] > 0).sum(0).tolist()[0],
    "the experts in use": in_use,
    "the number of experts in use": lambda m, h: by_those_in_use(m, h[:, :1], True) + h,
    "the classes present": over_the_classes_present,
    "centred rows": on_picked(lambda m, rows: rows - rows.mean(0)),
    "a running sum of rows": on_picked(lambda m, rows: rows.cumsum(0)),
    "attention among rows": on_picked(lambda m, rows: (rows @ rows.T).softmax(-1) @ rows),
    "reversed rows": on_picked(lambda m, rows: rows.flip(0)),
    "a row's place": on_picked(lambda m, rows: rows * torch.arange(len(rows))[:, None]),
    "a parameter by a row's place": on_picked(
        lambda m, rows: rows + m.table(torch.arange(len(rows)) % D)
    ),
    "a gate at zero by a row's place": on_picked(
        lambda m, rows: (
            rows + (m.biases[0] - m.biases[0].detach()) * torch.arange(len(rows))[:, None]
        )
    ),
    "the number of rows": on_picked(lambda m, rows: rows / len(rows)),
    "another mask": lambda m, h: h.masked_scatter(h[..., :1] > 0, h[h[..., 1] > -2]),
    "shifted places": on_places(lambda x, rows: x.index_add(0, (rows + T) % len(x), x[rows])),
    "places as values": on_places(lambda x, rows: x.index_add(0, rows, x[rows] * rows[:, None])),
    "places in another order": on_places(lambda x, rows: x.index_add(0, rows.flip(0), x[rows])),
    "places in a constant": on_places(
        lambda x, rows: x.index_add(0, rows, torch.arange(len(x) * D).view_as(x).to(x)[rows])
    ),
    "places among other rows": on_places(lambda x, rows: x.index_add(0, rows, x[rows // T])),
    "a sum by the tokens' places": added(lambda mask: mask.nonzero()[:, 1] % len(mask)),
    "a sum over pairs of examples": added(lambda mask: numbered(mask, 2)),
    "sorted and not put back": lambda m, h: h + h[h[:, 0, 0].argsort()],
    "chunks by their place": lambda m, h: in_chunks(m, h, lambda k, chunk, gates: chunk * k),
    "centred chunks": lambda m, h: in_chunks(m, h, lambda k, chunk, gates: chunk.softmax(0)),
    "chunks in another order": lambda m, h: in_chunks(m, h, order=-1),
    "a mean over the longest sequence": lambda m, h: recurrent(m, h, None),
    "targets of other lengths": lambda m, h: transcribed(m, h, lambda n: n.roll(1)),
    "bags across examples": lambda m, h: (
        h + F.embedding_bag(h.argmax(-1).flatten(), m.table.weight, torch.arange(len(h)))[:, None]
    ),
    "folded rows in another order": lambda m, h: folded(m, h, lambda rows: rows.roll(T)),
    "examples as places": lambda m, h: F.interpolate(h.movedim(0, 2), len(h), mode="area").movedim(
        2, 0
    ),
    "one triangular system": lambda m, h: (
        solved(m, h.transpose(0, 1)).transpose(0, 1) if len(h) == T else h
    ),
    "distances to other examples": lambda m, h: (
        h * torch.cdist(h[:, 0] + m.biases[0], h[:, 0].detach() + 1).mean(1)[:, None, None]
    ),
    "a table's row for each place": lambda m, h: (
        h * m.biases[torch.arange(len(h)), h[:, 0].argmax(-1)][:, None, None]
    ),
    "ranks in the batch": lambda m, h: ranked(m, h, lambda rows: rows[:, 0].sort().values),
    "a diagonal of examples": lambda m, h: torch.diag_embed(h[:, 0, 0]).sum(0)[:, None, None] * h,
    "attention along the examples": lambda m, h: attending(m, h, 1),
    "attention across examples": lambda m, h: unpadded_attention(
        m, h, lambda starts: starts.where(starts == starts[-1], 0)
    ),
    "a kernel": lambda m, h: Kernel.apply(h),
}


def inputs():
    return torch.randn(N, T, 3, dtype=torch.float64)


def run_on(model, records, loss, collate=None, units=None, **options):
    """The warnings of a run whose sum is the definition's."""
    found = one_step(model, records, loss, 0.7, collate, units, **options)
    assert_close(found.total, definition(model, records, loss, 0.7, collate, units))
    return found.warnings


def scores(model, batch):
    return score(model(batch[0]))


@pytest.mark.parametrize("name", SOUND)
def test_sound_models_take_one_pass(name, device):
    if "stand_in_gpu" in sys.modules and name in (
        "a packed sequence",
        "lengths in a list",
        "joined targets",
    ):
        pytest.skip("the stand-in device lacks torch's own CUDA kernel")
    model, x = network(SOUND[name]).to(device), inputs().to(device)
    assert not run_on(model, TensorDataset(x), scores, units=[0, 1, 1, 2, 3, 3])
    assert_exact(model, [x])


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_examples_is_caught(name):
    model, x = network(MIXING[name]), inputs()
    (told,) = run_on(model, TensorDataset(x), scores)
    assert "one at a time" in told
    run = private(model, data=TensorDataset(x), batch=N, poisson_sampling=False)
    (x,) = next(iter(run.loader))
    assert_refused(run, lambda: score(run.model(x)).mean().backward(), r"owned_rows\.py:\d+")


def in_steps(m, h):
    def is_full(rows):
        spare = rows.size(0)
        spare -= 1000
        return spare > 0

    return among(m, h, range(EXPERTS), is_full)


def by_loads(m, h):
    loads = m.router(h).argmax(-1).flatten().bincount(minlength=EXPERTS).tolist()
    return among(m, h, range(EXPERTS)) * (0.5 if loads[0] > 1000 else 1)


def by_added_loads(m, h):
    choices = m.router(h).argmax(-1).flatten()
    loads = choices.new_zeros(EXPERTS).scatter_add_(0, choices, torch.ones_like(choices))
    return h * (0.5 if loads.max() > 1000 else 1)


def by_their_number(m, h):
    used = (m.router(h).argmax(-1) * 0).unique().tolist()
    return among(m, h, used) / len(used)


def until_one_is_empty(m, h):
    for expert in m.experts:
        rows = h[h[..., 0] < 9]
        if len(rows) == 0:
            break
        h = expert(h)
    return h


UNREACHED = {
    "a test for no rows that ends a loop": until_one_is_empty,
    "a capacity factor": lambda m, h: among(m, h, [0], lambda rows: len(rows) > 9 * len(h)),
    "a least number": skipping(lambda rows: 0.01 * rows.numel() < -1),
    "an item of a shape": skipping(lambda rows: rows.shape[-2] > 1000),
    "a function of a count": skipping(lambda rows: max(map(len, [rows])) > 1000),
    "a count that is changed": in_steps,
    "numbered rows": on_picked(lambda m, rows: rows * (torch.arange(len(rows)) < 1000)[:, None]),
    "a mask's sum": lambda m, h: h * (0.5 if (h[..., 0] > 0).sum() > 9 * len(h) else 1),
    "loads that are added up": by_added_loads,
    "a list of counts": by_loads,
    "the length of a list of experts": by_their_number,
    "the length of unique": lambda m, h: by_places(m, h) / len((h.argmax(-1) * 0).unique()),
    "a model without source": skipping(eval("lambda rows: len(rows) > 1000")),
}


@pytest.mark.parametrize("name", UNREACHED)
def test_a_use_of_a_count_is_caught_before_any_batch_shows_it(name):
    model, data = network(UNREACHED[name]), TensorDataset(inputs())
    (told,) = run_on(model, data, scores)
    assert "count over the whole batch" in told
    run = private(model, data=data, batch=N, poisson_sampling=False)
    (x,) = next(iter(run.loader))
    assert_refused(run, lambda: score(run.model(x)).mean().backward(), "count over the whole")


def leaving_early(m, h, x):
    if (x[:, 0, 0] > 0).all():
        return h
    return m.experts[0](h)


def with_a_capacity(m, h, x):
    is_kept = (x[..., 0] > 0).cumsum(1) <= 2 * len(h)
    return h * is_kept[..., None]


@pytest.mark.parametrize("middle", [leaving_early, with_a_capacity])
def test_a_row_that_alone_would_go_another_way_is_found_within_its_batch(middle):
    layers = {name: getattr(network(None), name) for name in ("first", "experts", "last")}
    model = Net(lambda m, x: m.last(middle(m, m.first(x).tanh(), x)), **layers)
    x = -inputs().abs()
    x[2] *= -1
    (told,) = run_on(model, TensorDataset(x), scores)
    assert "one at a time" in told
    run = private(model, data=TensorDataset(x), batch=N, poisson_sampling=False)
    (x,) = next(iter(run.loader))
    assert_refused(run, lambda: score(run.model(x)).mean().backward(), "another output")


def test_a_frozen_row_that_is_written_through_a_constant_mask():
    def masked(m, h):
        h = h.clone()
        h[(torch.arange(T) % 2 == 0).expand(len(h), T)] = m.biases[0].detach()
        return h

    model, x = network(masked), inputs()
    assert not run_on(model, TensorDataset(x), scores)
    assert_exact(model, [x])


def test_lengths_that_the_loop_gives_the_model_in_a_list():
    def forward(m, x, lengths):
        return m.gru(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0]

    def loss(model, batch):
        return model(batch[0], (1 + (batch[0][:, 1:, 0] > 0).sum(1)).tolist()).square().sum(1)

    model, data = Net(forward, gru=nn.GRU(3, 4)).double(), TensorDataset(inputs())
    expected = definition(model, data, loss, 1.0)
    run = private(model, data=data, batch=N, poisson_sampling=False)
    loss(run.model, next(iter(run.loader))).mean().backward()
    run.optimizer.step()
    assert_close(summed(run), expected)


@pytest.mark.parametrize("name", ["a stack of experts", "sorted and grouped", "a tied table"])
def test_an_example_that_is_not_finite_adds_nothing(name):
    x = inputs()
    x[2, 1, 0] = torch.nan
    assert not run_on(network(SOUND[name]), TensorDataset(x), scores)


@pytest.mark.parametrize("name", ["a stack of experts", "a tied table"])
def test_laplace_noise_takes_the_gradients_whole(name):
    model, data = network(SOUND[name]), TensorDataset(inputs())
    found = one_step(model, data, scores, 0.7, plan={"mechanism": "laplace"})
    assert_close(found.total, definition(model, data, scores, 0.7, order=1))
    assert not found.warnings


# Batches whose collator lays the records end to end


def texts():
    return [torch.randint(50, (length,)) for length in (3, 1, 0, 7, 2, 4)]


def with_offsets(records, shift=0):
    lengths = torch.tensor([0, *map(len, records[:-1])])
    return torch.cat(records), (lengths.cumsum(0) - shift).clamp(min=0)


def bag_model(mode="mean"):
    bag, head = nn.EmbeddingBag(50, 8, mode=mode), nn.Linear(8, 2)
    return Net(lambda m, *batch: m.head(m.bag(*batch)), bag=bag, head=head).double()


def graphs():
    sizes = (3, 4), (1, 0), (5, 5), (4, 9), (2, 2), (6, 3)
    return [(torch.randn(n, 3).double(), torch.randint(n, (2, edges))) for n, edges in sizes]


def as_one_graph(records, is_shifted=True):
    nodes, edges = zip(*records, strict=True)
    counts = torch.tensor(list(map(len, nodes)))
    starts = (counts.cumsum(0) - counts) * is_shifted
    edges = [own + start for own, start in zip(edges, starts, strict=True)]
    return torch.cat(nodes), torch.cat(edges, 1), torch.repeat_interleave(counts)


def graph_model(between=lambda h: h, has_virtual_node=False):
    def forward(m, x, edges, graph):
        loops = torch.arange(len(x), device=x.device).repeat(2, 1)
        source, target = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
        degrees = x.new_zeros(len(x)).scatter_add_(0, target, x.new_ones(len(target)))
        h = between(m.first(x).tanh())
        if has_virtual_node:
            h = h + m.node(graph.new_zeros(graph[-1].item() + 1))[graph]
        h = m.norm(h.index_add(0, target, m.message(h[source])) / degrees[:, None])
        return m.head(h.new_zeros(int(graph.max()) + 1, D).index_add_(0, graph, h))

    layers = {"message": nn.Linear(D, D), "norm": nn.LayerNorm(D), "head": nn.Linear(D, 2)}
    return Net(forward, first=nn.Linear(3, D), node=nn.Embedding(1, D), **layers).double()


def of_all(model, batch):
    device = next(model.parameters()).device
    return score(model(*(each.to(device, copy=True) for each in batch)))


def engine_on(model, records, collate):
    """The engine, and a step on the loader's one batch."""
    run = private(model, data=records, batch=N, poisson_sampling=False, collate=collate)
    batch = next(iter(run.loader))
    return run, lambda: of_all(run.model, batch).mean().backward()


@pytest.mark.parametrize(
    ("make", "records", "collate"),
    [
        (bag_model, texts, with_offsets),
        (lambda: bag_model("max"), texts, with_offsets),
        (graph_model, graphs, as_one_graph),
        (lambda: graph_model(has_virtual_node=True), graphs, as_one_graph),
    ],
)
def test_bags_and_graphs_take_one_pass(make, records, collate, device):
    model, records = make().to(device), records()
    assert not run_on(model, records, of_all, collate)
    assert not run_on(model, records, of_all, collate, [0, 1, 1, 2, 3, 3], part_size=4)
    expected = definition(model, records, of_all, 1.0, collate)
    run, backward = engine_on(model, records, collate)
    backward()
    run.optimizer.step()
    assert_close(summed(run).to(expected), expected)


@pytest.mark.parametrize(
    ("make", "records", "collate"),
    [
        (bag_model, texts, lambda records: with_offsets(records, shift=1)),
        (graph_model, graphs, lambda records: as_one_graph(records, is_shifted=False)),
        (lambda: graph_model(lambda h: h - h.mean(0)), graphs, as_one_graph),
        (lambda: graph_model(lambda h: h / len(h)), graphs, as_one_graph),
    ],
)
def test_bags_and_graphs_that_mix_examples_are_caught(make, records, collate):
    model, records = make(), records()
    assert run_on(model, records, of_all, collate)
    assert_refused(*engine_on(model, records, collate), r"owned_rows\.py:\d+")


def test_a_loop_may_not_divide_by_the_nodes_of_its_batch():
    run = private(
        graph_model(), data=graphs(), batch=N, poisson_sampling=False, collate=as_one_graph
    )
    batch = next(iter(run.loader))
    loss = of_all(run.model, batch).sum() / len(batch[0])
    assert_refused(run, loss.backward, "count over the whole batch")


def test_a_loop_may_not_average_over_the_nodes_of_its_batch():
    model = Net(lambda m, x, *others: m.a(x), a=nn.Linear(3, 2)).double()
    assert_refused(*engine_on(model, graphs(), as_one_graph), "count of picked rows|picked tokens")


def with_guard(is_taken):
    """A layer that the batch takes, and an example with few edges would skip."""

    def forward(m, x, edges, graph):
        h = m.first(x)
        if is_taken(edges):
            h = m.second(h.index_add(0, edges[1], h[edges[0]]))
        return h.new_zeros(int(graph.max()) + 1, D).index_add_(0, graph, h)

    return Net(forward, first=nn.Linear(3, D), second=nn.Linear(D, D)).double()


def graphs_with(*edges):
    return [(torch.randn(3, 3).double(), torch.randint(3, (2, count))) for count in edges]


def test_a_test_for_no_rows_is_tried_on_an_example_that_has_none():
    model, records = with_guard(lambda e: e.shape[1] > 0), graphs_with(4, 3, 0, 3, 5, 4)
    assert run_on(model, records, of_all, as_one_graph)
    assert_refused(*engine_on(model, records, as_one_graph), "another output in its batch")


def test_a_unit_without_a_gradient_clears_no_test_for_later_ones():
    def loss(model, batch):
        return of_all(model, batch) * (batch[2].bincount() != 2)

    records = graphs_with(*[4, 3, 0, 3, 5, 4] * 2)
    records[2] = torch.randn(2, 3).double(), records[2][1]
    model = with_guard(lambda edges: edges.numel() > 0)
    assert run_on(model, records, loss, as_one_graph, part_size=N)


def test_the_count_is_a_unit_s_and_not_a_record_s():
    model, records = with_guard(lambda e: e.numel() != 0), graphs_with(0, 3, 4, 4, 0, 0, 5, 4)
    assert (
        "gradient alone"
        in run_on(model, records, of_all, as_one_graph, [0, 0, 1, 1, 2, 2, 3, 3])[0]
    )


def with_extras(records):
    """Only some records have further rows, which are laid end to end."""
    batch = {"x": torch.stack([x for x, _ in records])}
    if own := [row for _, rows in records for row in rows]:
        batch["rows"] = rnn.pad_sequence(own, True)
        batch["owners"] = torch.repeat_interleave(torch.tensor([len(r) for _, r in records]))
    return batch


def with_means(m, x, rows=None, owners=None):
    return m.a(x if rows is None else x.index_add(0, owners, rows.mean(1)[:, None].expand(-1, 3)))


@pytest.mark.parametrize(
    ("forward", "width", "told"),
    [
        (lambda m, x, rows=None, **_: m.a(x) * (1 if rows is None else 2), lambda k: 2, "alone"),
        (lambda m, b: m.a(b["x"]) * (b["rows"].ndim if "rows" in b else 1), lambda k: 2, "alone"),
        (with_means, lambda k: k, "padded to"),
    ],
)
def test_a_field_that_is_missing_or_padded_may_not_change_other_examples(forward, width, told):
    def loss(model, batch):
        return score(model(batch) if forward.__code__.co_argcount == 2 else model(**batch))

    records = [(torch.randn(3).double(), torch.randn(k % 3, width(k)).double()) for k in range(N)]
    model = Net(forward, a=nn.Linear(3, 2)).double()
    assert told in run_on(model, records, loss, with_extras)[0]
    run = private(model, data=records, batch=N, poisson_sampling=False, collate=with_extras)
    assert_refused(run, lambda: loss(run.model, next(iter(run.loader))).mean().backward(), told)


def test_a_loop_s_outputs_for_nodes_are_compared_too():
    model = Net(lambda m, x, *others: m.a(x / torch.ones(len(x)).sum()), a=nn.Linear(3, 2)).double()
    options = {"batch": N, "poisson_sampling": False, "collate": as_one_graph}
    run = private(model, data=graphs(), **options)
    batch = next(iter(run.loader))
    losses = torch.zeros(N).double().index_add(0, batch[2], run.model(*batch).square().sum(1))
    assert_refused(run, losses.mean().backward, "another output in its batch")


def test_bags_with_labels_are_not_taken_for_mixed():
    def collate(records):
        ids, labels = zip(*records, strict=True)
        return *with_offsets(ids), torch.tensor(labels)

    model, records = bag_model(), [(torch.arange(2 + row % 4), row % 2) for row in range(N)]
    run = private(model, data=records, batch=N, poisson_sampling=False, collate=collate)
    for _ in range(N):
        ids, offsets, labels = next(iter(run.loader))
        nn.functional.cross_entropy(run.model(ids, offsets), labels).backward()
        run.optimizer.step()
    assert run.engine.steps == N
