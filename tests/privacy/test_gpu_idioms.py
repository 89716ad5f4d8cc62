"""What scripts for a GPU write does there what it does on the CPU."""

import copy

import pytest
import torch
from one_pass_support import Net, assert_refused, clipped, example_gradients, private
from private_support import clipped_sum
from run_support import definition, one_step
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

ROWS, PLACES, WIDTH, BOUND = 5, 6, 8, 0.1


@torch.library.custom_op("idioms::attention", mutates_args=())
def attention(query: torch.Tensor) -> torch.Tensor:
    return query.tanh()


def unseen(allocate):
    """As Triton's kernels fill a new tensor."""

    def kernel(x):
        out = allocate(x)
        with torch._C.DisableTorchFunction():
            return out.copy_(x.tanh())

    return kernel


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel):
        ctx.save_for_backward(x)
        return kernel(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].tanh() ** 2), None


def offloaded(m, h, n):
    with torch.autograd.graph.save_on_cpu():
        return m.middle(h).tanh()[:, 0]


def checkpointed(m, h, n):
    def block(h):
        return functional.linear(m.middle(h).tanh(), functional.normalize(m.middle.weight))

    return checkpoint(block, h, use_reentrant=False)[:, 0]


def on_stream(m, h, n):
    if h.is_cuda:
        h.record_stream(torch.accelerator.current_stream())
    return h[:, 0]


def reversed_rows(h):
    rows = torch.arange(len(h), device=h.device)
    rows.data.copy_(rows.flip(0))
    return rows


def shifted_rows(h):
    rows = torch.arange(len(h), device=h.device)
    rows[1:].sub_(1)
    return rows


ROW_NUMBERS = {
    "arange on the device": lambda m, h, n: torch.arange(len(h), device=h.device),
    "arange on the CPU": lambda m, h, n: torch.arange(len(h)),
    "to a device": lambda m, h, n: torch.arange(len(h)).to(h.device),
    "to a tensor": lambda m, h, n: torch.arange(len(h)).to(n),
    "cuda": lambda m, h, n: getattr(torch.arange(len(h)), h.device.type)(),
    "type_as": lambda m, h, n: torch.arange(len(h)).type_as(n),
    "a range": lambda m, h, n: torch.tensor(range(len(h)), device=h.device),
    "LongTensor": lambda m, h, n: torch.LongTensor(range(len(h))).to(h.device),
    "keywords": lambda m, h, n: torch.arange(start=0, end=len(h), device=h.device),
    "a buffer": lambda m, h, n: m.rows[: len(h)],
}
SOUND = {
    **{name: lambda m, h, n, f=f: h[f(m, h, n), n] for name, f in ROW_NUMBERS.items()},
    "an index on the CPU": lambda m, h, n: h[:, 0] + m.table[n.cpu()],
    "a parameter that is moved": lambda m, h, n: (h + m.table.to(h.device))[:, 0],
    "weight norm": lambda m, h, n: h[:, 0] @ functional.normalize(m.middle.weight).T,
    "checkpoint": checkpointed,
    "save_on_cpu": offloaded,
    "type": lambda m, h, n: h.type(h.type())[:, 0],
    "record_stream": on_stream,
}
MIXING = {
    "written through a view": lambda m, h, n: h.detach()[shifted_rows(h), n] * h[:, 0],
    "written through data": lambda m, h, n: h[reversed_rows(h), n],
    "written, and detached": lambda m, h, n: h.detach()[reversed_rows(h), n] * h[:, 0],
}
KERNELS = {
    "a custom operator": attention,
    "into empty_like": unseen(torch.empty_like),
    "into empty": unseen(lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device)),
}
OPAQUE = {name: lambda m, h, n, f=f: Tanh.apply(h, f)[:, 0] for name, f in KERNELS.items()}


def setup(idiom, device):
    model = Net(
        lambda m, x, n: m.last(idiom(m, m.first(x), n)),
        first=nn.Linear(WIDTH, WIDTH),
        middle=nn.Linear(WIDTH, WIDTH),
        last=nn.Linear(WIDTH, 3),
        table=torch.randn(PLACES, WIDTH),
    )
    model.register_buffer("rows", torch.arange(64))
    inputs = torch.randn(ROWS, PLACES, WIDTH).double(), torch.randint(PLACES, (ROWS,))
    return model.to(device, torch.float64), [each.to(device) for each in inputs]


def losses(model, batch):
    return model(*batch).logsumexp(1)


def engine_error(idiom, device):
    model, inputs = setup(idiom, device)
    samples = example_gradients(copy.deepcopy(model), inputs, losses)
    found = clipped(private(model, max_grad_norm=BOUND), inputs, losses)
    return (found - clipped_sum([each.cpu() for each in samples], BOUND)).norm()


@pytest.mark.parametrize("name", SOUND)
def test_the_engine_is_exact_on_a_sound_idiom(device, name):
    assert engine_error(SOUND[name], device) < 1e-9


@pytest.mark.parametrize("name", MIXING)
def test_the_engine_refuses_row_numbers_that_were_rewritten(device, name):
    model, inputs = setup(MIXING[name], device)
    run = private(model)
    assert_refused(run, lambda: losses(run.model, inputs).mean().backward(), "mixes or reorders")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", OPAQUE)
def test_the_engine_treats_a_custom_kernel_as_on_the_cpu(name):
    def outcome(device):
        try:
            assert engine_error(OPAQUE[name], device) < 1e-9
        except ValueError as error:
            return str(error)

    assert outcome("cuda") == outcome("cpu")


@pytest.mark.parametrize("name", SOUND | MIXING | OPAQUE)
def test_a_run_meets_the_definition(device, name):
    model, inputs = setup((SOUND | MIXING | OPAQUE)[name], device)
    found = one_step(model, TensorDataset(*(each.cpu() for each in inputs)), losses, BOUND)
    expected = definition(model, TensorDataset(*inputs), losses, BOUND)
    assert (found.total - expected).norm() < 1e-9
    if name not in OPAQUE:
        assert bool(found.warnings) == (name in MIXING)


def test_the_engine_trains_a_model_that_was_compiled_in_place(device):
    model, inputs = setup(SOUND["weight norm"], device)
    samples = example_gradients(copy.deepcopy(model), inputs, losses)
    model.compile(backend="eager")
    found = clipped(private(model, max_grad_norm=BOUND), inputs, losses)
    assert (found - clipped_sum([each.cpu() for each in samples], BOUND)).norm() < 1e-9


def test_an_input_that_a_checkpoint_makes_again_may_not_be_changed_either(device):
    def block(m, h):
        h = h.detach().tanh()
        out = m.middle(h)
        h -= h.mean(0)
        return out.tanh()

    model, inputs = setup(
        lambda m, h, n: checkpoint(block, m, h, use_reentrant=False)[:, 0], device
    )
    run = private(model)
    assert_refused(run, lambda: losses(run.model, inputs).mean().backward(), "changed in place")


@pytest.fixture
def _tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("_tf32")
@pytest.mark.parametrize("leak", [0, 1e-4])
def test_tf32_hides_nothing_from_an_experiment(device, leak):
    def loss(model, batch):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=torch.backends.cudnn.allow_tf32):
            return model(batch[0]).square().mean((1, 2)) * (1 + leak * len(batch[0]))

    model = nn.Sequential(nn.Conv1d(16, 32, 3), nn.Tanh(), nn.Linear(32, 16)).to(device)
    told = one_step(model, TensorDataset(torch.randn(9, 16, 34)), loss, BOUND).warnings
    assert any("one at a time" in text for text in told) == bool(leak)
    assert torch.backends.cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == "high"
