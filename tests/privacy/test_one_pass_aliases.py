"""Writes to memory that one-pass clipping still needs, and values that outlive their pass."""

import dataclasses

import pytest
import torch
from one_pass_support import SIZE, Net, assert_exact, assert_refused, private, score, summed
from private_support import clipped_sum
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

N = SIZE
pytestmark = pytest.mark.filterwarnings("ignore:.*epsilon does not hold")


def net(forward, **parts):
    torch.manual_seed(0)
    model = Net(forward, a=nn.Linear(N, N), b=nn.Linear(N, N), **parts)
    for name in "mean", "variance":
        model.register_buffer(name, torch.ones(N))
    return model.double()


def mlp():
    return net(lambda m, x: m.b(m.a(x).tanh()))


def batch(*shape):
    return torch.randn(N, *shape or (N,), dtype=torch.float64)


def backward(model, x):
    output = model(x)
    score(output).sum().backward()


def assert_loop_is_exact(make, loop, x):
    """The reference is the same loop on each example alone, with a plain model."""
    samples = []
    for row in x.split(1):
        model = make()
        loop(model, row)
        grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
        samples.append(torch.cat([grad.flatten() for grad in grads]))
    bound = torch.stack(samples).norm(dim=1).median().item()
    run = private(make(), max_grad_norm=bound, loss_reduction="sum", wrap_model=False)
    loop(run.model, x)
    run.optimizer.step()
    assert (summed(run) - clipped_sum([torch.stack(samples)], bound)).norm() <= 1e-9 * bound


def through_one_buffer(model, x):
    buffer = torch.empty_like(x[:1])
    for part in x.split(1):
        backward(model, buffer.copy_(part))


def through_one_array(model, x):
    array = x[:1].clone().numpy()
    for part in x.split(1):
        array[:] = part.numpy()
        backward(model, torch.from_numpy(array))


def with_a_perturbed_input(model, x):
    x = x.clone().requires_grad_()
    backward(model, x)
    x.data += 0.3 * x.grad.sign()


@pytest.mark.parametrize("loop", [through_one_buffer, through_one_array, with_a_perturbed_input])
@pytest.mark.parametrize("is_image", [False, True])
def test_an_input_may_change_after_the_backward_pass(is_image, loop):
    def convolution():
        torch.manual_seed(0)
        return nn.Conv2d(16, 64, 3).double()

    assert_loop_is_exact(
        *((convolution, loop, batch(16, 6, 6)) if is_image else (mlp, loop, batch()))
    )


@pytest.mark.parametrize("rows", [N, 1])
def test_two_backward_passes_through_one_forward_pass(rows):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(20, N), nn.Linear(N, N)).double()

    def loop(model, x):
        output = model(x)
        score(output).sum().backward(retain_graph=True)
        output.sin().sum().backward()

    assert_loop_is_exact(make, loop, torch.randint(20, (rows, N)))


def test_a_layer_that_is_frozen_for_the_backward_pass_gets_nothing():
    def loop(model, x):
        output = model(x)
        model.a.requires_grad_(False)
        score(output).sum().backward()
        model.a.requires_grad_(True)

    assert_loop_is_exact(mlp, loop, batch())


def normalized():
    model = mlp()
    weight_norm(model.a)
    return model


def product(m, x):
    return F.linear(x, m.a.weight @ m.b.weight * m.mean).tanh()


@pytest.mark.parametrize(
    "make",
    [
        normalized,
        lambda: net(product),
        lambda: net(lambda m, x: checkpoint(product, m, x, use_reentrant=False)),
    ],
)
@pytest.mark.parametrize("is_hidden", [False, True])
def test_weights_and_masks_may_change_after_the_backward_pass(is_hidden, make):
    def loop(model, x):
        backward(model, x)
        if len(x) > 1:
            for tensor in *model.parameters(), model.mean:
                (tensor.data if is_hidden else tensor.detach()).sub_(0.3)

    assert_loop_is_exact(make, loop, batch())


def with_a_hook_on_a_clone(m, x):
    weight = m.a.weight.clone()
    weight.register_hook(lambda grad: grad * 0.1)
    return m.b(F.linear(x, weight) + x @ weight.t())


def with_an_inference_constant(m, x):
    with torch.inference_mode():
        ones = torch.ones(N)
    return m.a(x) * (m.b.bias + ones)


def scaled(value):
    value.register_hook(lambda grad: grad * 0.1)
    return value


def with_a_stale_view(m, x):
    weight = m.a.weight.clone()
    rows = weight[:3]
    weight += m.b.weight
    return F.linear(x, F.normalize(rows))


def with_an_idle_cast(m, x):
    weight = m.a.weight * 2
    with torch.no_grad():
        scale = weight.double().abs().mean()
    return F.linear(x, weight / scale)


def with_a_logged_peak(m, x):
    h = m.a(x)
    m.peak = torch.maximum(getattr(m, "peak", torch.zeros(())), h.detach().abs().max())
    m.first = h.detach()[0].unsqueeze_(0)
    return m.b(h.tanh()).tanh()


ONES = torch.ones(N, dtype=torch.float64)
SOUND = {
    "hook on a clone": with_a_hook_on_a_clone,
    "hook on a layer's constant": lambda m, x: m.b((x + scaled(m.a(ONES))).tanh()),
    "hook on its rows": lambda m, x: m.b((x + scaled(m.a(ONES.expand(len(x), N)))).tanh()),
    "hook on a broadcast": lambda m, x: m.b((x + scaled(m.a.bias.expand(len(x), N))).tanh()),
    "stale view": with_a_stale_view,
    "idle cast": with_an_idle_cast,
    "inference constant": with_an_inference_constant,
    "Variable": lambda m, x: m.b(m.a(Variable(x))),
    "logging in a checkpoint": lambda m, x: checkpoint(
        with_a_logged_peak, m, x, use_reentrant=False
    ),
    "a buffer's entry": lambda m, x: m.a(x) * m.mean[x.argmax(1).squeeze()].view(-1, 1),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_is_exact(name):
    assert_exact(net(SOUND[name]), [batch()])


def test_a_buffer_may_be_one_of_the_inputs():
    def losses(model, inputs):
        return score(model(inputs[0], model.mean.expand(len(inputs[0]), N)))

    assert_exact(net(lambda m, x, state: m.b(m.a(x) + state)), [batch()], losses)


def test_a_constant_may_be_cached_in_a_batch_of_one():
    def forward(m, x):
        m.scale = x.new_tensor([1, 2, 3, 4, 5]) if m.scale is None else m.scale
        return m.a(x) * m.scale

    run = private(net(forward, scale=None))
    for rows in 1, N:
        backward(run.model, batch()[:rows])
        run.optimizer.step()
    assert run.engine.steps == 2


def test_a_mask_that_once_had_the_batch_s_size_stays_a_constant():
    run, mask = private(net(lambda m, x, mask: m.a(x) * mask[None])), torch.rand(N).double()
    run.model(batch(), mask)  # with N examples, it is taken for theirs
    score(run.model(batch()[1:], mask)).mean().backward()
    run.optimizer.step()
    assert summed(run).any()


def written(write):
    def forward(m, x):
        x = x.clone()
        write(x)
        return m.a(x)

    return forward


def centre_each_row(x):
    mean = x.mean(0)
    for row in x:
        row -= mean


def centred_by(make):
    def forward(m, x):
        mean = make(m, x)
        mean.data.add_(x.mean(0))
        return m.a(x - mean)

    return forward


def by_running_statistics(m, x):
    h = m.a(x)
    with torch.no_grad():
        F.batch_norm(h, m.mean, m.variance, training=True)
    return m.b(h - m.mean)


def with_a_stale_transpose(m, x):
    weight = m.a.weight.clone()
    transpose = weight.t()
    weight.mul_(2)
    return x @ transpose


def with_shifted_numbers(m, x):
    numbers = torch.arange(len(x))
    numbers[1:].sub_(1)
    return m.a(x[numbers])


def weighted_by_the_batch(m, x):
    return F.cross_entropy(m.a(x), x.argmax(1), weight=x[:, 0].abs(), reduction="none")


def with_counted_positions(m, x):
    positions = torch.zeros(len(x), dtype=torch.long)
    return x + F.embedding(positions, m.a.weight, scale_grad_by_freq=True)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad.masked_fill_(ctx.saved_tensors[0].abs() > 0.5, 0)


class Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


MIXES, SHARES = "mixes or reorders", "shares its memory"
REFUSED = {
    "mixup in place": (written(lambda x: x[1:].lerp_(x[:-1].clone(), 0.3)), MIXES),
    "rows copied": (written(lambda x: x[:2].copy_(x[2:4])), MIXES),
    "rows centred": (written(centre_each_row), MIXES),
    "through data": (written(lambda x: x.data[1:].add_(x.mean(0))), MIXES),
    "into a new tensor": (centred_by(lambda m, x: x.new(N).zero_()), SHARES),
    "into a shared value": (centred_by(lambda m, x: m.b.bias * 1), SHARES),
    "running statistics": (by_running_statistics, "buffer 'mean' stores values"),
    "Variable": (lambda m, x: m.a(x - Variable(x.mean(0))), "out of one-pass clipping's sight"),
    "a sum as the divisor": (lambda m, x: torch.div(1, m.a(x).sum()).view(1), "the whole batch"),
    "stale transpose": (with_a_stale_transpose, "'a.weight' was changed in place"),
    "gradient changed": (
        lambda m, x: (StraightThrough.apply(m.a(x)) + m.b(x)).tanh(),
        "'b.weight' was changed in place between",
    ),
    "dataclass": (lambda m, x: Output(m.b(Mix.apply(m.a(x)))), f"a backward function.*{MIXES}"),
    "shifted numbers": (with_shifted_numbers, MIXES),
    "in a nested list": (lambda m, x: m.a(x - x.new_tensor([[x.mean()]])), "the whole batch"),
    "class weights": (weighted_by_the_batch, f"cross_entropy {MIXES}"),
    "the batch as a table": (lambda m, x: m.a(torch.embedding(x, ONES.long())), "cannot follow"),
    "frequencies": (with_counted_positions, "scale_grad_by_freq"),
    "vmap": (lambda m, x: torch.vmap(m.a)(x), "'a.weight': linear is called under vmap"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    forward, message = REFUSED[name]
    run = private(net(forward), optimizer=torch.optim.SGD)
    assert_refused(run, lambda: backward(run.model, batch()), message)


def test_a_sparse_input_is_refused():
    run, x = private(mlp(), optimizer=torch.optim.SGD), batch().to_sparse()
    assert_refused(run, lambda: backward(run.model, x), "'a.weight': linear has no rule")


def test_the_loader_s_batch_is_not_copied_and_so_must_not_change():
    run = private(mlp(), data=batch(), optimizer=torch.optim.SGD)
    x = next(iter(run.loader))
    backward(run.model, x)
    assert_refused(run, x.zero_, "'a.weight' was changed in place between")


def test_an_activation_that_changes_before_the_step_is_refused():
    run = private(net(lambda m, x: (h := m.a(x), m.b(h))), optimizer=torch.optim.SGD)
    hidden, output = run.model(batch())
    output.sum().backward()
    assert_refused(run, hidden.detach().zero_, "'b.weight' was changed in place between")


@pytest.mark.parametrize("make", [mlp, lambda: net(product)])
def test_a_hook_on_a_parameter_is_refused(make):
    model = make()
    run = private(model, optimizer=torch.optim.SGD)
    with model.b.weight.register_hook(lambda grad: grad * torch.eye(N)):
        backward(run.model, batch())
    assert_refused(run, lambda: None, "'b.weight' has a gradient hook")


def averaged_after_a_warm_up(m, x):
    h = m.a(x)
    output = m.b(h - m.mean.clone())
    if m.is_warm:
        m.mean.lerp_(h.detach().mean(0), 0.1)
    return output


def recurrent(m, x):
    is_fresh = m.state is None or len(m.state) != len(x)
    m.state = (m.a(x) + m.b(torch.zeros_like(x) if is_fresh else m.state)).tanh()
    return m.state


@pytest.mark.parametrize(
    ("forward", "message"),
    [(averaged_after_a_warm_up, "buffer 'mean' stores"), (recurrent, "an earlier forward pass")],
)
def test_state_that_first_appears_in_a_later_pass_is_refused(forward, message):
    model = net(forward, is_warm=False, state=None)
    run = private(model, optimizer=torch.optim.SGD)
    for rows in N - 1, N:
        backward(run.model, batch()[:rows])
        run.optimizer.zero_grad()
    model.is_warm = True
    if model.state is not None:
        model.state = model.state.detach()
    assert_refused(run, lambda: backward(run.model, batch()), message)


def test_a_kept_view_of_a_function_s_own_temporary_is_refused():
    def forward(m, x):
        output = m.a(x if m.kept is None else x @ m.kept)
        m.kept = torch.einsum("bi,bj->ij", x, x)
        return output

    run = private(net(forward, kept=None), optimizer=torch.optim.SGD)
    run.model(batch())
    assert_refused(run, lambda: backward(run.model, batch()), "an earlier forward pass")


WRITES = {
    "copy_": lambda state, x: state.copy_(x),
    "through data": lambda state, x: state.data.add_(x),
    "to data": lambda state, x: setattr(state, "data", x.clone()),
    "set_": lambda state, x: state.set_(x.clone()),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_buffer_that_is_an_input_is_refused(name):
    model = net(lambda m, x, state: (m.a(x + state), WRITES[name](state, x))[0])
    model.register_buffer("state", batch())
    run = private(model, optimizer=torch.optim.SGD)
    assert_refused(run, lambda: run.model(batch(), model.state).sum().backward(), "'state' stores")


def test_a_buffer_that_an_earlier_pass_has_filled_stays_refused():
    model = net(averaged_after_a_warm_up, is_warm=True)
    run = private(model, optimizer=torch.optim.SGD)
    run.model(batch())
    model._forward = lambda m, x: m.a(x)
    assert_refused(run, lambda: backward(run.model, batch()), "buffer 'mean' stores")


def with_a_kept_weight(m, x):
    m.kept = m.b.weight * 2
    return checkpoint(lambda h: F.linear(h, m.kept).tanh(), m.a(x), use_reentrant=False)


def with_a_kept_activation(m, x):
    m.kept = m.a(x)
    return checkpoint(lambda h: m.b(m.kept).tanh() + h, x, use_reentrant=False)


@pytest.mark.parametrize("forward", [with_a_kept_weight, with_a_kept_activation])
def test_a_checkpoint_that_reads_what_a_later_view_has_replaced_is_refused(forward):
    run, x = private(net(forward), optimizer=torch.optim.SGD), batch()
    loss = score(run.model(x)).sum() + score(run.model(x)).sum()
    assert_refused(run, loss.backward, "second run differs from its first")


def test_a_recurrence_after_the_model_in_its_checkpoint_is_refused():
    run = private(mlp(), optimizer=torch.optim.SGD)
    cell = nn.RNNCell(N, N).double().requires_grad_(False)
    output = checkpoint(lambda x: cell(h := run.model(x), h.sin()), batch(), use_reentrant=False)
    assert_refused(run, output.sum().backward, "rnn_tanh_cell is a function that")
