"""What hand-written models do, with the batch size equal to their other sizes."""

import operator

import numpy as np
import pytest
import torch
from one_pass_support import SIZE, Net, assert_exact, assert_refused, clipped, private, score
from torch import distributions, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F

N = SIZE
MIXES = "mixes or reorders|may mix the examples|over the whole batch"


def between(function, **parts):
    """``function(model, h)`` between two layers. It returns a row of any size for each example."""

    def forward(m, x):
        h = function(m, m.a(x))
        return m.b(h.reshape(len(x), -1, 1))

    return Net(forward, a=nn.Linear(N, N), b=nn.Linear(1, 2), **parts)


def constant(*shape):
    return torch.arange(np.prod(shape), dtype=torch.float64).view(shape).sin()


def masked_mean(m, h):
    mask = (h[..., 0] > -9) & (torch.arange(N) < 3)
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def rotary(m, h, count):
    turned, rest = h[..., :count], h[..., count:]
    return torch.cat([turned * constant(N, count), rest], -1)


def cached(m, h):
    keys, outputs = torch.tensor([]), []
    for t in range(N):
        keys = torch.cat([keys, h[:, t : t + 1]], dim=-2)
        outputs.append(F.scaled_dot_product_attention(h[:, t : t + 1], keys, keys))
    return torch.hstack(outputs)


def static_cache(m, h):
    cache = h.new_zeros(len(h), 2 * N, N)
    early = cache[:, :N]  # a view from before the write
    cache.index_copy_(1, torch.arange(N), h)
    return early.cumsum(1)


def u_net(m, h):
    skip = m.down(h[:, None])
    low, places = F.max_pool2d(skip, 2, return_indices=True)
    up = F.max_unpool2d(low, places, 2, output_size=(N, N))
    return m.up(torch.cat([up, F.interpolate(low, N, mode="bilinear"), skip], 1))


def autoencoder(m, h):
    posterior = distributions.Normal(h, m.p.exp())
    z = posterior.loc + posterior.scale * constant(N, N)
    prior = distributions.Normal(torch.zeros_like(z), 1.0)
    return distributions.kl_divergence(posterior, prior) + posterior.log_prob(z.sin())


def quantized(m, h):
    codes = m.p[torch.cdist(h.flatten(0, 1), m.p.detach()).argmin(1)].view_as(h)
    return h + (codes - h).detach() + (codes - h.detach()).square()


def warped(m, h):
    grid = F.affine_grid(h[:, :2, :3], (len(h), 1, N, N), align_corners=False)
    return F.grid_sample(h[:, None], grid, align_corners=False)


def unrolled(m, h):
    state = None
    for step in h.unbind(1):
        state = m.cell(step, state)
    return state[0] * state[1] if isinstance(state, tuple) else state


def recurrent(m, h):
    out, state = m.rnn(h if m.rnn.batch_first else h.transpose(0, 1))
    states = torch.cat(state, -1) if isinstance(state, tuple) else state
    out = out if m.rnn.batch_first else out.transpose(0, 1)
    return torch.cat([out.flatten(1), states.transpose(0, 1).flatten(1)], 1)


def accumulated(m, h):
    total = h.new_zeros(h.shape)
    for t in range(N):
        total[:, t] += h[:, : t + 1].mean(1)
    return total


def transcribed(m, h):
    scores, lengths = h.log_softmax(-1).transpose(0, 1), [N] * len(h)
    return F.ctc_loss(scores, h[:, 0, :2].argsort() + 1, lengths, [2] * len(h), reduction="none")


def rows(h):
    return np.arange(len(h))


def matrix():
    return torch.randn(N, N)


def picks(h):
    return h[:, 0, 0].gt(0).long().repeat(N)[:, None]


def implicit(function, h):
    with pytest.warns(UserWarning, match="Implicit dimension"):
        return function(h)


SOUND = {
    "masked mean": (masked_mean, {}),
    "robust scaling": (
        lambda m, h: (h - h.quantile(0.5, 1, True)) / h.quantile(h.new_tensor([0, 1]), 2, True)[1],
        {},
    ),
    "one slope, time first": (lambda m, h: m.s(h.transpose(0, 1)).transpose(0, 1), {"s": nn.PReLU}),
    "partly rotary": (lambda m, h: rotary(m, h, 2), {}),
    "wholly rotary": (lambda m, h: rotary(m, h, N), {}),
    "growing cache": (cached, {}),
    "static cache": (static_cache, {}),
    "squeeze and excite": (
        lambda m, h: h * m.c(F.adaptive_avg_pool1d(h, 1)).sigmoid().expand_as(h),
        {"c": lambda: nn.Conv1d(N, N, 1)},
    ),
    "u-net": (
        u_net,
        {"down": lambda: nn.Conv2d(1, 2, 3, padding=1), "up": lambda: nn.ConvTranspose2d(6, 1, 2)},
    ),
    "variational autoencoder": (autoencoder, {"p": lambda: torch.randn(N)}),
    "vector quantization": (quantized, {"p": matrix}),
    "spatial transformer": (warped, {}),
    "prototypes": (lambda m, h: torch.cdist(h[:, 0], m.p), {"p": matrix}),
    "cosine head": (lambda m, h: F.cosine_similarity(h[:, :1], m.p, -1), {"p": matrix}),
    "distance to a centre": (lambda m, h: F.pairwise_distance(h, m.p), {"p": matrix}),
    "outer product": (lambda m, h: torch.outer(h[:, 0, 0], m.p[0]), {"p": matrix}),
    "learned fill": (
        lambda m, h: h.masked_fill(h > 0, m.p),
        {"p": lambda: torch.ones(())},
    ),
    "upper triangle": (lambda m, h: h[:, torch.ones(N, N, dtype=torch.bool).triu()], {}),
    "numpy rows": (lambda m, h: h[rows(h)[:, None], h[..., 0].argsort(1)], {}),
    "numpy axis": (lambda m, h: h.sum(np.int64(1))[:, np.int64(2)], {}),
    "keywords": (
        lambda m, h: torch.flatten(input=F.linear(weight=m.p, input=h), start_dim=1),
        {"p": matrix},
    ),
    "maximum by keyword": (lambda m, h: torch.max(h, other=h.mT), {}),
    "padding of every axis": (lambda m, h: F.pad(h, (1, 0, 0, 1, 0, 0)), {}),
    "new axis in place": (lambda m, h: h.clone().unsqueeze_(0).sum(0), {}),
    "special functions": (lambda m, h: torch.special.expit(h) * torch.special.erf(h), {}),
    "accumulated in place": (accumulated, {}),
    "new constant": (lambda m, h: h * h.new_tensor(range(N)) + h.new(N).fill_(2), {}),
    "transcription loss": (transcribed, {}),
    "spectral filter": (
        lambda m, h: torch.fft.irfft(torch.fft.rfft(h) * torch.view_as_complex(m.p)),
        {"p": lambda: torch.randn(N, 3, 2)},
    ),
    "spectral product": (
        lambda m, h: (torch.fft.fft(h) @ torch.view_as_complex(m.p)).abs(),
        {"p": lambda: torch.randn(N, N, 2)},
    ),
    "transition scores": (lambda m, h: h * m.p[h.argmax(1), h.argmin(2)][:, None], {"p": matrix}),
    "bias for each token": (lambda m, h: h[:, 0] * m.p[0][h.argmax(1)], {"p": matrix}),
    "selected columns": (
        lambda m, h: h[:, 0] * m.p.index_select(1, h[:, 0].argmax(1)).T,
        {"p": matrix},
    ),
    "tensordot": (lambda m, h: torch.tensordot(m.p, h, ([0], [1])).movedim(1, 0), {"p": matrix}),
    "scores with a bias": (lambda m, h: torch.baddbmm(m.p, h, h.mT, alpha=0.5), {"p": matrix}),
    "in-place ReLU on constants": (
        lambda m, h: h * m.c(m.c(constant(N, N)).relu_()) + m.c(constant(N)).mul_(3),
        {"c": lambda: nn.Linear(N, N)},
    ),
    "gathered from rows of parameters": (
        lambda m, h: h[:, 0] * m.p.repeat_interleave(len(h), 0).gather(1, picks(h)).view(N, -1).T,
        {"p": matrix},
    ),
    "softmax without an axis": (lambda m, h: implicit(F.log_softmax, h[:, 0]), {}),
    "a variance for each row": (
        lambda m, h: F.gaussian_nll_loss(h[:, 0], h[:, 1], h[:, 2, 0].exp(), reduction="none"),
        {},
    ),
    "triplets": (
        lambda m, h: F.triplet_margin_with_distance_loss(
            *h.unbind(1)[:3], margin=9, reduction="none"
        ),
        {},
    ),
    "linear systems": (lambda m, h: torch.linalg.solve(h @ h.mT + torch.eye(N), h[:, 0]), {}),
    "tails": (lambda m, h: torch.special.log_ndtr(h).rot90(1, (1, 2)), {}),
    "template from a row": (lambda m, h: h + torch.ones_like(h[0]), {}),
    **{
        kind.__name__: (unrolled, {"cell": lambda kind=kind: kind(N, N)})
        for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)
    },
    "LSTM": (recurrent, {"rnn": lambda: nn.LSTM(N, N, 2, batch_first=True, bidirectional=True)}),
    "projected LSTM": (recurrent, {"rnn": lambda: nn.LSTM(N, N, 2, bias=False, proj_size=2)}),
    "GRU": (recurrent, {"rnn": lambda: nn.GRU(N, N, 2, bidirectional=True)}),
    "RNN": (recurrent, {"rnn": lambda: nn.RNN(N, N, nonlinearity="relu", bias=False)}),
    "frozen GRU": (recurrent, {"rnn": lambda: nn.GRU(N, N).requires_grad_(False)}),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_is_exact(name):
    function, parts = SOUND[name]
    model = between(function, **{key: make() for key, make in parts.items()})
    assert_exact(model.double(), [torch.randn(N, N, N, dtype=torch.float64)])


def test_a_scalar_parameter_leaves_the_result_s_type_alone():
    run = private(Net(lambda m, x: x * m.p, p=torch.ones(())))
    assert run.model(torch.ones(N, N, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_a_constraint_written_through_data_reaches_the_parameter():
    def forward(m, x):
        m.p.data.clamp_(max=1)
        m.p[0].detach().zero_()
        return x * m.p

    run = private(Net(forward, p=torch.full((N,), 2.0)))
    clipped(run, [torch.randn(N, N)])
    assert run.model.p.tolist() == [0, 1, 1, 1, 1]


def through_data(m, h):
    h.data.sub_(h.data.mean(0))
    return h


def assigned_data(m, h):
    h.data = h.data.flip(0)
    return h


def through_an_earlier_view(m, h):
    store = h.new_zeros(h.shape)
    first = store[0]
    store.copy_(h.detach())
    return h * first


def filled_with_a_statistic(m, h):
    return h * h.new_full((N,), h.detach().std())


@torch.library.custom_op("lsops_tests::relu", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


def recorded(m, h):
    mean, variance = torch.zeros(N), torch.ones(N)
    torch.batch_norm(h.detach(), None, None, mean, variance, True, 1.0, 1e-5, False)
    return h * mean


# No gradient passes from one example to another in these, so the probe cannot see them.
UNSOUND = {
    "write through data": through_data,
    "assignment to data": assigned_data,
    "view from before a write": through_an_earlier_view,
    "keywords out of order": lambda m, h: (
        h * torch.matmul(other=h.new_ones(N, N), input=h[:, 0].detach().T).T[:, None]
    ),
    "distances between examples": lambda m, h: (
        h * F.pairwise_distance(h[:, :1].detach(), h[:, 0].detach())[..., None]
    ),
    "diagonal over the first axes": lambda m, h: (
        h * torch.diag_embed(h[:, 0].detach(), dim1=0, dim2=1).sum(2, keepdim=True)
    ),
    "axis as a tensor": lambda m, h: h * h.detach().cumsum(torch.tensor(0)),
    "maximum into a buffer": lambda m, h: h * torch.max(h.detach(), out=torch.zeros(())),
    "shift in place": lambda m, h: h * operator.ilshift(torch.ones(1).long(), h.long().max()),
    "softmax without an axis": lambda m, h: h * implicit(F.softmax, h.detach()),
    "statistics of the operator": recorded,
    "filled with a statistic": filled_with_a_statistic,
    "operator with torch's name": lambda m, h: h * torch.ops.lsops_tests.relu(h.detach()),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_mixing_without_a_gradient_is_refused(name):
    run = private(between(UNSOUND[name]), optimizer=torch.optim.SGD)
    x = torch.randn(N, N, N)
    assert_refused(run, lambda: score(run.model(x)).mean().backward(), f"{MIXES}|cannot follow")


def test_a_mask_of_two_rows_is_not_their_numbers():
    second = torch.tensor([False, True])
    model = Net(lambda m, x: m.a(x) * x[second], a=nn.Linear(N, N))
    run = private(model, optimizer=torch.optim.SGD)
    assert_refused(run, lambda: run.model(torch.randn(2, N)).sum().backward(), MIXES)


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad


def add_to_first_row(h):
    h[0].add_(h[1])
    return h


@pytest.mark.parametrize("last", [Centre.apply, add_to_first_row])
def test_mixing_in_the_model_s_last_step_is_refused(last):
    run = private(Net(lambda m, x: last(m.a(x)), a=nn.Linear(N, N)), optimizer=torch.optim.SGD)
    assert_refused(run, lambda: score(run.model(torch.randn(N, N))).mean().backward(), MIXES)


@pytest.mark.parametrize("size", [1, N])
@pytest.mark.parametrize("target", ["a.bias", "seen"])
def test_statistics_written_to_the_model_s_state_are_refused(target, size):
    def forward(m, x):
        m.state_dict(keep_vars=True)[target].data.copy_(x.mean(0))
        return m.a(x)

    model = Net(forward, a=nn.Linear(N, N))
    model.register_buffer("seen", torch.zeros(N))
    run = private(model)
    with pytest.raises(ValueError, match=f"'{target}' stores values from the batch"):
        run.model(torch.randn(size, N)).sum().backward()


def test_statistics_are_refused_in_a_wrapper_that_renames_its_state():
    def forward(m, x):
        m.seen.copy_(x.mean(0))
        return m.a(x)

    model = Net(forward, a=nn.Linear(N, N))
    model.register_buffer("seen", torch.zeros(N))
    run = private(nn.Sequential(checkpoint_wrapper(model)))
    with pytest.raises(ValueError, match="seen' stores values from the batch"):
        run.model(torch.randn(N, N)).sum().backward()


def carried_state(m, x):
    h = m.a(x) + m.state
    m.state = h.detach().mean(0)
    return h


def running_mean(m, x):
    h = m.a(x - m.state)
    m.state.data.lerp_(x.mean(0), 0.1)
    return h


@pytest.mark.parametrize("forward", [carried_state, running_mean])
def test_values_kept_from_an_earlier_batch_are_refused(forward):
    model = Net(forward, a=nn.Linear(N, N))
    model.register_buffer("state", torch.zeros(N), persistent=False)
    run = private(model)
    clipped(run, [torch.randn(N, N)])
    with pytest.raises(ValueError, match="an earlier forward pass kept values"):
        clipped(run, [torch.randn(N, N)])
    assert run.engine.steps == 1


@pytest.mark.parametrize("size", [2, N])
def test_positions_with_a_first_axis_of_one_are_shared(size):
    model = Net(lambda m, x, places: (x + m.e(places)).sin(), e=nn.Embedding(N, N)).double()
    x, places = torch.randn(size, N, N, dtype=torch.float64), torch.arange(N)[None]
    assert_exact(model, [x], lambda model, inputs: score(model(inputs[0], places)))


def test_positions_of_the_batch_s_size_are_refused_with_the_cure():
    model = Net(lambda m, x, places: x + m.e(places), e=nn.Embedding(N, N))
    run, inputs = private(model, optimizer=torch.optim.SGD), (torch.randn(N, N, N), torch.arange(N))
    assert_refused(run, lambda: run.model(*inputs).sum().backward(), "first axis of size 1")
