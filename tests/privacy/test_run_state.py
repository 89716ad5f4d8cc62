"""What passes may leave behind: in the model, in ``.grad``, and in the generators."""

import copy
import random
import types
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from run_support import (
    as_a_whole,
    classify,
    definition,
    each,
    flat,
    mlp,
    one_step,
    start,
    table,
)
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import TensorDataset, default_collate

from conftest import needs_torchscript
from lsops import NoiseStream
from lsops.privacy import _earlier_steps

pytestmark = pytest.mark.filterwarnings("ignore:units are worked one at a time")


@pytest.fixture(params=[classify, as_a_whole], ids=["one pass", "alone"])
def loss(request):
    return request.param


class Keeper(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.keep, self.plain, self.is_set = keep, None, False
        self.register_buffer("seen", torch.zeros(24))
        self.shift = nn.Parameter(torch.zeros(24))

    def forward(self, x):
        with torch.no_grad():
            self.keep(self, x)
        return x - self.seen + self.shift + (0 if self.plain is None else self.plain)


def first_batch_only(layer, x):
    if not layer.is_set:
        layer.shift.data.copy_(x.mean(0))
        layer.is_set = True


def running_float(layer, x):
    layer.plain = 0.5 * (layer.plain or 0.0) + x.mean().item()


def first_mean(layer, x):
    layer.plain = x.mean(0) if layer.plain is None else layer.plain


STORES = {
    "in place": lambda m, x: m.seen.lerp_(x.mean(0), 0.1),
    "through data": lambda m, x: m.seen.data.add_(x.sum(0)),
    "a new buffer": lambda m, x: setattr(m, "seen", x.mean(0)),
    "through item": lambda m, x: m.seen.fill_(x.max().item()),
    "a parameter": lambda m, x: m.shift.copy_(x[0]),
    "a parameter's data": lambda m, x: setattr(m.shift, "data", x.mean(0)),
    "a first batch": first_batch_only,
    "a float": running_float,
    "an attribute": first_mean,
}
LAYERS = {name: lambda keep=keep: Keeper(keep) for name, keep in STORES.items()}
LAYERS["running statistics"] = lambda: nn.Sequential(
    nn.Unflatten(1, (4, 6)), nn.InstanceNorm1d(4, track_running_stats=True), nn.Flatten()
)


@pytest.mark.parametrize("name", LAYERS)
def test_a_model_that_stores_data_is_refused_and_left_as_it_was(name, loss):
    run, model, _ = start(mlp(LAYERS[name]()), loss=loss, batch_size=40)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"stores values from the batch|carries values"):
        list(run)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert run.steps == 0
    assert getattr(model[2], "plain", None) is None


def through_numpy(param, values):
    param.detach().numpy()[:] = values.numpy()


def as_statistics(param, values):
    functional.batch_norm(values.expand(2, -1), param, torch.ones_like(param), training=True)


WRITES = {
    "NumPy": through_numpy,
    "an overload": torch.ops.aten.add_.Tensor,
    "a keyword": lambda param, values: nn.init.constant_(param, float(values[0])),
    "running statistics": as_statistics,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_frozen_parameter_that_stores_data_is_refused_and_left_as_it_was(name, loss):
    keeper = Keeper(lambda m, x: WRITES[name](m.shift, x.mean(0))).requires_grad_(False)
    with pytest.raises(ValueError, match=r"'2\.shift' stores values"):
        list(start(mlp(keeper), loss=loss, batch_size=40)[0])
    assert not keeper.shift.any()


@pytest.mark.parametrize("as_array", [torch.Tensor.numpy, np.asarray])
def test_a_large_parameter_that_numpy_writes_to_in_a_later_step(as_array, loss):
    def write(keeper, x):
        if run.steps:
            as_array(keeper.large.detach())[:24] = x[0].tolist()

    keeper = Keeper(write)
    keeper.large = nn.Parameter(torch.zeros(20_000), requires_grad=False)
    run, _, _ = start(mlp(keeper), loss=loss, batch_size=40)
    with pytest.raises(ValueError, match=r"'2\.large' stores values"):
        list(run)
    assert (run.steps, keeper.large.any()) == (1, False)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_large_frozen_parameter_that_torchscript_writes_to_is_refused():
    write = torch.jit.trace(lambda param, x: param.add_(x.sum()), (torch.ones(1), torch.ones(1)))
    keeper = Keeper(lambda m, x: write(m.large, x))
    keeper.large = nn.Parameter(torch.zeros(20_000), requires_grad=False)
    with pytest.raises(ValueError, match=r"'2\.large' stores values"):
        list(start(mlp(keeper), batch_size=40)[0])


def test_a_table_that_renormalizes_the_rows_in_use_is_refused(loss):
    model = nn.Sequential(nn.Embedding(9, 3, max_norm=0.1))
    data, before = TensorDataset(1 + torch.arange(40) % 8, torch.arange(40) % 3), flat(model)
    with pytest.raises(ValueError, match=r"'0\.weight' stores values"):
        list(start(model, data=data, loss=loss, batch_size=40)[0])
    assert torch.equal(flat(model), before)


HARMLESS = {
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(24, 24)),
    "the older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(24, 24)),
    "a counter": lambda: Keeper(lambda m, x: m.seen.add_(1)),
    "a constraint": lambda: Keeper(lambda m, x: m.shift.data.clamp_(min=0.5)),
    "a look at activations": lambda: Keeper(lambda m, x: setattr(m, "last", x)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_state_that_holds_no_data_advances_once_a_step(name, loss):
    model, data = mlp(HARMLESS[name]()), table()
    assert_close(one_step(model, data, loss, 0.5).total, definition(model, data, loss, 0.5))
    twin = copy.deepcopy(model)
    run, _, optimizer = start(model, torch.optim.SGD, data, loss, batch_size=12, steps=3)
    optimizer.param_groups[0]["lr"] = 0
    for _ in run:
        loss(twin, data[:1])
    assert_close(model.state_dict(), twin.state_dict())


def test_pretrained_batch_norm_trains_on_its_stored_statistics(loss):
    model, data = mlp(nn.BatchNorm1d(24)), table()
    model(torch.randn(50, 6, dtype=torch.float64))
    expected = definition(copy.deepcopy(model).eval(), data, loss, 0.5)
    assert_close(one_step(model, data, lambda m, b: loss(m.train(), b), 0.5).total, expected)
    before = copy.deepcopy(list(model.buffers()))
    list(start(model, loss=loss)[0])
    assert model[2].training
    assert_close(list(model.buffers()), before)


def test_batch_norm_without_statistics_gets_a_warning():
    with pytest.warns(UserWarning, match="'2' has none yet"):
        start(mlp(nn.BatchNorm1d(24)))


def test_batch_norm_on_one_row_whose_gradient_is_permuted():
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.head = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Linear(4, 3)

        def forward(self, x):
            tokens = self.norm(self.conv(x)).flatten(2).permute(0, 2, 1)
            return self.head(tokens.contiguous().tanh()).mean(1)

    model = Patches().double().eval()
    data = TensorDataset(torch.randn(4, 2, 3, 3, dtype=torch.float64), torch.arange(4) % 3)
    twice = definition(model, data, as_a_whole, 0.5, lambda rows: default_collate(rows * 2))
    assert_close(one_step(model, data, as_a_whole, 0.5).total, twice)


def test_no_raw_gradient_is_left_on_a_second_model(loss):
    front = nn.Linear(6, 6).double()
    list(start(loss=lambda model, b: loss(model, (front(b[0]), b[1])), steps=2)[0])
    assert front.weight.grad is None


def test_a_parameter_outside_the_model_and_one_that_is_unfrozen_later(loss):
    model, data = mlp(), table(10)
    scale = nn.Parameter(torch.ones((), dtype=torch.float64))
    model[0].requires_grad_(False)
    run, _, _ = start(
        model,
        lambda params, lr: torch.optim.SGD([*params, scale], 0),
        data,
        lambda m, b: loss(m, b) * scale,
        noise_multiplier=0,
        max_grad_norm=1e3,
        steps=2,
    )
    for step in run:
        assert (model[0].weight.grad is None) == (step == 1)
        model.requires_grad_()
    params = [model[0].weight, scale]
    expected = torch.autograd.grad(as_a_whole(model, data[:]) * scale, params)
    assert_close([param.grad for param in params], list(expected))


class Jitter:
    def __init__(self, draw):
        self.data, self.draw = table(), draw

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index][0] + self.draw(), self.data[index][1]


def seed_everything():
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)  # noqa: NPY002


# A worker that is no fork imports these anew, so each is seeded here and again for each run.
class Holder:
    generator = np.random.default_rng(0)

    def __call__(self):
        return self.generator.random()


class Heir(Holder):
    def __call__(self):
        return super().__call__()


class Helper:
    @property
    def value(self):
        return self.draw()

    @staticmethod
    def draw(*, generator=random.Random(0)):  # noqa: B008
        return generator.random()


settings = types.ModuleType("settings")
settings.generator = random.Random(0)


def from_helper(helper):
    return helper.value


def from_settings():
    return settings.generator.random()


def held_by_a_class():
    Holder.generator = np.random.default_rng(0)
    return Heir()


def named_by_a_helper():
    Helper.draw.__kwdefaults__["generator"].seed(0)
    return partial(from_helper, Helper())


def held_by_a_module():
    settings.generator.seed(0)
    return from_settings


def held_by_a_closure():
    generator = np.random.default_rng(0)
    return lambda: generator.random()


DRAWS = {
    "a class's generator": held_by_a_class,
    "a helper's generator": named_by_a_helper,
    "a module's generator": held_by_a_module,
    "a closure's generator": held_by_a_closure,
    "torch": lambda: partial(torch.rand, ()),
    "Python": lambda: random.random,
    "NumPy": lambda: np.random.rand,
    "a NumPy generator": lambda: partial(np.random.Generator.random, np.random.default_rng(0)),
    "a Python generator": lambda: random.Random(0).random,
    "a torch generator": lambda: partial(
        torch.rand, (), generator=torch.Generator().manual_seed(0)
    ),
}


@pytest.mark.parametrize("place", ["data set", "worker", "loss"])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_secret_whatever_the_script_has_seeded(name, place):
    options = {"num_workers": int(place == "worker")}
    if place == "worker" and name in ("a closure's generator", "a torch generator"):
        options["multiprocessing_context"] = "fork"  # torch sends neither to any other worker

    def total():
        seed_everything()
        draw = DRAWS[name]()
        if place == "loss":
            return one_step(mlp(), table(), lambda m, b: each(m(b[0] + draw()), b[1]), 1).total
        return one_step(mlp(), Jitter(draw), classify, 1, **options).total

    assert not torch.allclose(total(), total())


def test_dropout_is_secret_after_a_data_set_that_seeds(loss):
    def total():
        torch.manual_seed(0)
        data = Jitter(lambda: 0 * torch.manual_seed(0).initial_seed())
        return one_step(mlp(nn.Dropout()), data, loss, 1).total

    assert not torch.allclose(total(), total())


def test_a_loss_that_seeds_gives_each_unit_the_draws_that_it_gets_alone():
    def loss(model, batch):
        torch.manual_seed(0)
        return each(functional.dropout(model(batch[0])), batch[1])

    model, data = mlp(), table()
    assert_close(one_step(model, data, loss, 1).total, definition(model, data, loss, 1))


def test_each_unit_has_its_own_mask(loss):
    model = nn.Sequential(nn.Dropout(), nn.Linear(2000, 3, bias=False)).double()
    data = TensorDataset(torch.ones(2, 2000, dtype=torch.float64), torch.zeros(2).long())
    dropped_twice = (one_step(model, data, loss, 1).total == 0).double().mean()
    assert 0.2 < dropped_twice < 0.3


def test_the_script_s_generators_go_on_as_if_there_had_been_no_step(loss):
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand(), generator.random()  # noqa: NPY002

    generator = np.random.default_rng(0)
    data = Jitter(lambda: sum(draws()))
    run, _, _ = start(mlp(nn.Dropout()), data=data, loss=loss, steps=2)
    seed_everything()
    found = [draws() for _ in run]
    seed_everything()
    generator = np.random.default_rng(0)
    assert found == [draws(), draws()]


@pytest.mark.parametrize("sampling", ["poisson", "shuffle"])
def test_a_seeded_stream_repeats_a_run_with_or_without_workers(sampling, loss):
    def weights(seed, workers=0):
        torch.manual_seed(0)
        options = {"noise": NoiseStream(seed), "num_workers": workers, "part_size": 4}
        data = Jitter(random.random)
        run, model, _ = start(mlp(nn.Dropout()), None, data, loss, options, sampling=sampling)
        list(run)
        assert run.report().seeded
        return flat(model)

    assert torch.equal(weights(0), weights(0, workers=2))
    assert not torch.equal(weights(0), weights(1))


def test_a_generator_that_is_made_at_the_first_call_is_secret_too():
    class Lazy:
        generator = None

        def __call__(self):
            self.generator = self.generator or np.random.default_rng(0)
            return self.generator.random()

    def shifted(draw):
        return lambda model, batch: each(model(batch[0] + draw()), batch[1])

    model, data = mlp(), Jitter(None)
    for is_in_loss in False, True:
        totals = []
        for _ in range(2):
            data.draw, loss = (float, shifted(Lazy())) if is_in_loss else (Lazy(), classify)
            totals.append(one_step(model, data, loss, 1).total)
        assert not torch.allclose(*totals)


def test_one_draw_for_all_rows_from_the_loss_s_own_generator_goes_one_at_a_time():
    generator = np.random.default_rng(0)
    found = one_step(mlp(), table(), lambda m, b: classify(m, b) * (generator.random() < 2), 1)
    assert "once for all the rows" in found.warnings[0]


def test_state_that_holds_no_data_advances_in_empty_steps_and_after_a_failed_pass():
    def squeezed(model, batch):
        return each(model(batch[0]).squeeze(), batch[1][:, None].squeeze(1)).mean()

    for seed in range(8):
        model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(24, 24)))
        twin, options = copy.deepcopy(model), {"noise": NoiseStream(seed)}
        run, _, _ = start(model, loss=squeezed, options=options, batch_size=1, steps=1)
        list(run)
        twin(table()[:][0])
        assert_close(list(model.buffers()), list(twin.buffers()))


def test_no_activation_and_no_statistic_stays_behind(loss):
    model, teacher = mlp(HARMLESS["a look at activations"]()), mlp(nn.BatchNorm1d(24))
    list(start(model, loss=lambda m, b: loss(m, (b[0], teacher(b[0]).argmax(1))), steps=2)[0])
    assert not hasattr(model[2], "last")
    assert not teacher[2].running_mean.any()


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("kind", ["script", "trace"])
def test_a_torchscript_layer_trains(kind, is_frozen):
    inner = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).double().eval()
    plain, data = nn.Sequential(inner.requires_grad_(not is_frozen), mlp()), table()
    expected = definition(plain, data, classify, 0.1)
    made = torch.jit.script(inner) if kind == "script" else torch.jit.trace(inner, data[:][0])
    model = nn.Sequential(made, plain[1])
    settings = {"noise_multiplier": 0, "batch_size": 12, "steps": 1, "max_grad_norm": 0.1}
    run, *_ = start(model, data=data, **settings)
    with pytest.warns(UserWarning, match="one at a time"):
        assert list(run) == [1]
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    assert_close(12 * torch.cat([grad.flatten() for grad in grads]), expected)


def test_a_run_after_torch_s_flags_were_frozen(monkeypatch):
    def loss(model, batch):
        with torch.backends.cudnn.flags(enabled=True):
            return classify(model, batch)

    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    model, data = mlp(), table()
    found = one_step(model, data, loss, 1)
    assert_close(found.total, definition(model, data, loss, 1))
    assert torch.backends.cudnn.allow_tf32
    assert not found.warnings


def test_a_first_step_on_several_ranks_samples_all_parameters_once(monkeypatch):
    run, _, _ = start(steps=1)
    monkeypatch.setattr(run._ranks, "size", 2)
    monkeypatch.setattr(run._ranks, "gather", lambda own: [own, own])
    monkeypatch.setattr(run._ranks, "warn_if_apart", mock.Mock(side_effect=InterruptedError))
    monkeypatch.setattr(_earlier_steps, "_samples_of", sample := mock.Mock(return_value={}))
    with pytest.raises(InterruptedError):
        list(run)
    assert sample.call_count == 1
