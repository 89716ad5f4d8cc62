"""What a script does to the engine's objects after ``make_private``."""

import contextlib
import copy
import dataclasses
import io
import pickle
from types import SimpleNamespace

import pytest
import torch
from private_support import backward, dataset, network, setup, train, weights
from torch import nn
from torch.utils.data import DataLoader, Subset

from lsops.privacy import DPLSSGD, PrivacyEngine, check_independence

pytestmark = pytest.mark.filterwarnings("ignore:poisson_sampling=False")
NOISE = {"noise_multiplier": 1.0, "max_grad_norm": 1.0}


def sgd(params):
    return torch.optim.SGD(params, lr=0.1)


def trained(**options):
    run = setup(PrivacyEngine(accountant="rdp"), **options)
    train(run, run.loader)
    return run


def fresh(**options):
    return setup(PrivacyEngine(accountant="rdp"), **options)


def doubts(run):
    return " ".join(run.engine.report(1e-5).doubts)


@pytest.mark.parametrize("mode", ["one_pass", "hooks"])
def test_stepping_the_private_optimizer_that_was_passed_in_is_refused(mode):
    model = network()
    given = DPLSSGD(model.parameters(), lr=0.1, expected_batch_size=8, **NOISE)
    run = fresh(model=model, optimizer=lambda _: given, grad_sample_mode=mode)
    before, batches = weights(run), iter(run.loader)
    backward(run, next(batches))
    with pytest.raises(RuntimeError, match="would not count this step"):
        given.step()
    assert torch.equal(weights(run), before)
    run.optimizer.step()
    assert run.engine.steps == 1


def test_a_new_engine_takes_over_what_a_live_optimizer_has_spent():
    run = trained()
    run.engine = PrivacyEngine(accountant="rdp")
    with pytest.warns(UserWarning, match="steps before"):
        run.model, run.optimizer, run.loader = run.engine.make_private(
            module=run.model, optimizer=run.optimizer, data_loader=run.loader, **NOISE
        )
    train(run, run.loader)
    assert run.engine.steps == 10


@pytest.mark.parametrize("weights_are", ["kept", "partly new", "loaded", "drawn anew"])
def test_a_set_up_that_is_run_again_on_the_trained_model(weights_are):
    run = trained()
    if weights_are == "partly new":
        nn.init.normal_(next(run.model.parameters()))
    elif weights_are == "loaded":
        run.model.load_state_dict(fresh().model.state_dict())
    elif weights_are == "drawn anew":
        for param in run.model.parameters():
            param.data.normal_()
    is_fresh = weights_are in ("loaded", "drawn anew")
    run.engine = PrivacyEngine(accountant="rdp")
    run.model, run.optimizer, run.loader = run.engine.make_private_with_epsilon(
        module=run.model,
        optimizer=sgd(run.model.parameters()),
        data_loader=run.loader,
        target_epsilon=3,
        target_delta=1e-5,
        epochs=1,
        max_grad_norm=1.0,
    )
    with contextlib.nullcontext() if is_fresh else pytest.warns(UserWarning, match="steps before"):
        train(run, run.loader)
    assert run.engine.steps == (5 if is_fresh else 10)
    with pytest.raises(RuntimeError, match="5 planned steps"):
        train(run, run.loader)


def test_a_history_that_the_script_carries_to_a_new_engine_counts_once():
    run = trained()
    history, run.engine = run.engine.accountant.history, PrivacyEngine(accountant="rdp")
    run.engine.accountant.history = list(history)
    run.model, run.optimizer, run.loader = run.engine.make_private(
        module=run.model, optimizer=sgd(run.model.parameters()), data_loader=run.loader, **NOISE
    )
    train(run, run.loader)
    assert run.engine.steps == 10


def test_a_failed_make_private_leaves_the_budget_in_the_inner_optimizer_s_state():
    model = network()
    run, resumed = trained(model=model), fresh()
    inner = run.optimizer.original_optimizer
    with pytest.raises(ValueError, match="noise_multiplier must be"):
        setup(None, model, lambda _: inner, run.loader, noise_multiplier=-1.0)
    train(run, run.loader)
    resumed.optimizer.load_state_dict(inner.state_dict())
    assert resumed.engine.steps == 10


def test_the_inner_optimizer_loads_nothing_of_a_refused_state():
    inner = fresh().optimizer.original_optimizer
    with pytest.raises(ValueError, match="cannot also count laplace"):
        inner.load_state_dict(trained(mechanism="laplace").optimizer.state_dict())
    assert not inner.state


def test_the_sampling_rate_cannot_be_assigned():
    sampler = fresh().loader.batch_sampler
    with pytest.raises(AttributeError, match="call make_private again"):
        sampler.sample_rate = 0.8
    assert sampler.sample_rate == copy.deepcopy(sampler).sample_rate == 0.2


def test_an_instance_norm_that_kept_its_buffers_is_refused():
    norm = nn.InstanceNorm2d(2, track_running_stats=True)
    norm.track_running_stats = False
    with pytest.raises(ValueError, match="goes on recording statistics"):
        fresh(model=nn.Sequential(norm, *network()))


def test_quantization_may_not_observe_the_data():
    model = nn.Sequential(torch.ao.quantization.FakeQuantize(), *network())
    with pytest.raises(ValueError, match="records the range of the data"):
        fresh(model=model)
    model[0].disable_observer()
    assert trained(model=model).engine.steps == 5


def test_a_mean_over_the_batch_by_another_name():
    criterion = nn.KLDivLoss(reduction="batchmean")
    with pytest.raises(ValueError, match="got 'batchmean'"):
        fresh(criterion=criterion, loss_reduction="sum")
    assert fresh(criterion=criterion).optimizer.loss_reduction == "mean"


def test_raw_gradients_in_the_memory_of_private_ones_are_refused():
    run = trained(optimizer=sgd)
    batches = iter(run.loader)
    x, _ = next(batches)
    run.model._module.forward(torch.ones(x.shape)).mean().backward()
    with pytest.raises(RuntimeError, match="applies raw gradients"):
        sgd(run.model.parameters()).step()


def test_raw_steps_on_a_new_head_are_refused():
    model = network()
    run = fresh(model=model)
    model[3], batches = nn.Linear(12, 3), iter(run.loader)
    backward(run, next(batches))
    with pytest.raises(RuntimeError, match="nothing to apply"):
        sgd(model[3].parameters()).step()


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


class Wrapped(nn.Sequential):
    def forward(self, x):
        return Output(super().forward(x))


def test_two_batches_in_one_backward_pass_are_seen_through_a_dataclass():
    run = fresh(model=Wrapped(*network()), poisson_sampling=False)
    batches = iter(run.loader)
    loss = sum(run.criterion(run.model(x).logits, y) for x, y in (next(batches), next(batches)))
    with pytest.raises(ValueError, match="different batches"):
        loss.backward()


@pytest.mark.parametrize("mode", ["hooks", "one_pass"])
def test_an_argument_may_refer_to_itself(mode):
    class Configured(nn.Sequential):
        def forward(self, x, config):
            return super().forward(x)

    run, config = fresh(model=Configured(*network()), grad_sample_mode=mode), SimpleNamespace()
    config.model = SimpleNamespace(parent=config)
    for x, y in run.loader:
        run.optimizer.zero_grad()
        run.criterion(run.model(x, config), y).backward()
        run.optimizer.step()
    assert (run.engine.steps, doubts(run)) == (5, "")


def test_check_independence_takes_a_dataclass_apart():
    model, batch = nn.Linear(3, 2), Output(torch.randn(4, 3))
    assert check_independence(model, lambda m, b: m(b.logits).square().mean(), batch)
    with pytest.raises(ValueError, match="one example changes another's"):
        check_independence(
            model, lambda m, b: m(b.logits - b.logits.mean(0)).square().mean(), batch
        )


def test_fixed_batches_follow_the_data_set_s_length():
    subset = Subset(dataset(), list(range(16)))
    run = fresh(poisson_sampling=False, loader=DataLoader(subset, 8, shuffle=True))
    subset.indices += range(16, 24)
    assert len(list(run.loader)) == 3


def test_a_checkpoint_written_by_hand_keeps_the_accountant_s_ids(tmp_path):
    run, resumed = trained(), fresh()
    state = run.engine.accountant.state_dict()
    saved = {"module_state_dict": run.model.state_dict(), "privacy_accountant_state_dict": state}
    torch.save(saved, tmp_path / "run.pt")
    resumed.engine.accountant.load_state_dict(state)
    resumed.engine.load_checkpoint(path=tmp_path / "run.pt", module=resumed.model)
    assert resumed.engine.steps == 5


def test_the_accountant_s_state_carries_doubts_and_adds_to_other_steps():
    doubted, other = fresh(), trained()
    with pytest.warns(UserWarning, match="does not hold"):
        train(doubted, DataLoader(dataset(), 8))
    for _ in range(2):
        other.engine.accountant.load_state_dict(doubted.engine.accountant.state_dict())
    assert other.engine.steps == 10
    assert "other rows than a new batch" in doubts(other)


def test_steps_that_a_script_adds_to_the_accountant_s_state_count():
    state, resumed = trained().engine.accountant.state_dict(), fresh()
    state["history"].append((2.0, 0.5, 3))
    resumed.engine.accountant.load_state_dict(state)
    assert resumed.engine.accountant.history == [(1.0, 0.2, 5), (2.0, 0.5, 3)]


def test_the_doubt_of_a_replaced_accountant_survives_a_resume():
    run, resumed = fresh(), fresh()
    run.engine.accountant = pickle.loads(pickle.dumps(trained().engine.accountant))
    resumed.optimizer.load_state_dict(run.optimizer.state_dict())
    assert "was replaced" in doubts(resumed)


def test_a_copy_of_a_copy_counts_in_the_engine_that_was_copied_with_it():
    run = fresh()
    run.hooks, (run.model, run.optimizer) = None, copy.deepcopy((run.model, run.optimizer))
    twin = copy.deepcopy(run)
    train(twin, twin.loader)
    assert twin.engine.steps == run.engine.steps == 5


def test_per_layer_bounds_load_after_a_layer_is_frozen():
    model = network()
    run = fresh(model=model, clipping="per_layer", max_grad_norm=[1.0, 2.0, 3.0, 4.0])
    model[0].requires_grad_(False)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert run.optimizer.max_grad_norms == [1, 2, 3, 4]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_pickled_optimizer_holds_no_data_set(shuffle):
    data, file = dataset(), io.BytesIO()
    run = trained(poisson_sampling=False, loader=DataLoader(data, 8, shuffle))
    run.optimizer.zero_grad()
    torch.save(run.optimizer, file)
    assert data.tensors[0].numpy().tobytes() not in file.getvalue()


@pytest.mark.parametrize("mode", ["hooks", "one_pass"])
def test_the_plain_model_holds_no_clipped_sum(mode):
    model = trained(grad_sample_mode=mode).model.to_standard_module()
    assert all(param.summed_grad is None for param in model.parameters())


@pytest.mark.parametrize("mode", ["hooks", "one_pass"])
@pytest.mark.parametrize("part", ["model", "parameters", "optimizer", "copy"])
def test_a_pickle_before_zero_grad_holds_no_raw_gradient(mode, part):
    run, file = trained(grad_sample_mode=mode), io.BytesIO()
    params = list(run.model.parameters())
    params[0].note = "kept"
    parts = {"model": run.model, "parameters": params, "optimizer": run.optimizer}
    torch.save(parts.get(part) or copy.deepcopy((run.model, run.optimizer)), file)
    assert part == "copy" or b"kept" in file.getvalue()
    for param in params:
        assert param.detach().numpy().tobytes() in file.getvalue()
        for raw in [param.summed_grad] + [param.grad_sample] * (mode == "hooks"):
            assert raw.numpy().tobytes() not in file.getvalue()
