"""What the engine refuses at set-up, and that a refusal changes nothing."""

import pytest
import torch
from private_support import network, setup, train
from torch import nn

from lsops import NoiseStream
from lsops.optim import LSSGD
from lsops.privacy import PrivacyEngine

GHOST = {"grad_sample_mode": "ghost"}
WEIGHTS = torch.tensor([1.0, 1.0, 100.0])
TARGET = {"target_epsilon": 1.0, "target_delta": 1e-5, "epochs": 1, "mechanism": "laplace"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"noise_multipler": 2.0}, TypeError, "noise_multipler"),
        ({**TARGET, "poison_sampling": False}, TypeError, "poison_sampling"),
        ({"clipping": "adaptive"}, ValueError, "needs a PrivateRun"),
        ({"clipping": "layer"}, ValueError, "clipping must be one of"),
        ({"grad_sample_mode": "ghost_fsdp"}, ValueError, "grad_sample_mode must be one of"),
        ({"mechanism": "normal"}, ValueError, "mechanism must be one of"),
        ({"clipping": "per_layer"}, ValueError, "must be a list with clipping='per_layer'"),
        ({"max_grad_norm": [1.0] * 4}, ValueError, "must be a list with clipping='per_layer'"),
        ({"noise_multiplier": float("nan")}, ValueError, "noise_multiplier must be finite"),
        ({"rand_on_empty": True}, ValueError, "twice the bound"),
        ({"criterion": nn.CrossEntropyLoss(WEIGHTS)}, ValueError, "class weights"),
        ({**GHOST, "criterion": nn.NLLLoss(WEIGHTS)}, ValueError, "class weights"),
        ({"criterion": nn.MSELoss(reduction="sum")}, ValueError, "must be loss_reduction"),
        ({"criterion": nn.MSELoss(), "loss_reduction": "sum"}, ValueError, "be loss_reduction"),
        ({"noise": NoiseStream(), "noise_generator": torch.Generator()}, ValueError, "with noise"),
        ({"noise_generator": 5}, TypeError, "must be a torch.Generator"),
        ({"loader": [1, 2]}, TypeError, "must be a DataLoader"),
        ({"optimizer": lambda _: torch.optim.SGD(network().parameters())}, ValueError, "module's"),
        ({**TARGET, "target_epsilon": 0}, ValueError, "target_epsilon must be finite"),
        ({**TARGET, "target_epsilon": 1e-20, "target_delta": 0}, ValueError, "no noise multiplier"),
        ({**TARGET, "target_delta": 1}, ValueError, "target_delta must lie between"),
        ({**TARGET, "target_delta": 0, "mechanism": "gaussian"}, ValueError, "only with Laplace"),
        ({**TARGET, "epochs": 0}, ValueError, "epochs must be finite"),
    ],
)
def test_bad_arguments_leave_the_model_and_the_engine_usable(options, error, message):
    engine, model = PrivacyEngine(), network()
    with pytest.raises(error, match=message):
        setup(engine, model, **options)
    assert vars(model).keys() == vars(network()).keys()
    run = setup(engine, model)
    train(run, run.loader)
    assert engine.accountant.history == [(1.0, 0.2, 5)]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.DataParallel(nn.Linear(2, 2)), "DataParallel"),
        (nn.BatchNorm1d(2), "BatchNorm"),
        (nn.BatchNorm1d(2).requires_grad_(False), "statistics over the batch"),
        (nn.BatchNorm1d(2, affine=False, track_running_stats=False), "over the batch"),
        (nn.InstanceNorm1d(2, track_running_stats=True), "statistics over the batch"),
        (nn.Embedding(2, 2, max_norm=1.0), "max_norm"),
    ],
)
def test_layers_that_break_the_guarantee(layer, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        setup(model=nn.Sequential(nn.Linear(2, 2), layer))


def test_frozen_batch_norm_in_eval_mode_is_accepted_while_it_stays_so():
    norm = nn.BatchNorm2d(2).requires_grad_(False).eval()
    run = setup(model=nn.Sequential(norm, network()))
    train(run, run.loader)
    run.model.train()
    with pytest.raises(ValueError, match="statistics over the batch"):
        train(run, run.loader)
    assert not norm.running_mean.any()


def test_parameters_left_to_another_optimizer_warn():
    with pytest.warns(UserWarning, match="that the optimizer lacks"):
        setup(optimizer=lambda params: LSSGD(list(params)[1:]))


def test_an_accountant_replaced_too_late_warns():
    run = setup()
    run.engine.accountant = PrivacyEngine().accountant
    with pytest.warns(UserWarning, match="replaced after make_private"):
        run.engine.get_epsilon(1e-5)


def test_secure_mode_refuses_every_seed():
    with pytest.raises(ValueError, match="secure_mode"):
        PrivacyEngine(secure_mode=True, noise=NoiseStream(0))
    for seed in {"noise": NoiseStream(0)}, {"noise_generator": torch.Generator()}:
        with pytest.raises(ValueError, match="secure_mode"):
            setup(PrivacyEngine(secure_mode=True), **seed)
    assert setup(PrivacyEngine(secure_mode=True)).optimizer.secure_mode


def test_an_accountant_that_can_understate_is_refused():
    with pytest.raises(ValueError, match="understate"):
        PrivacyEngine(accountant="gdp")


def test_one_engine_counts_one_mechanism():
    with pytest.raises(ValueError, match="cannot also count laplace"):
        setup(setup().engine, mechanism="laplace")


@pytest.mark.parametrize(
    "name", ["_prepare_model", "_prepare_optimizer", "_prepare_data_loader", "_prepare_criterion"]
)
def test_an_override_that_would_not_be_called_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"overrides {name}"):
        setup(type("Engine", (PrivacyEngine,), {name: lambda *args, **kwargs: None})())


def test_a_loss_without_the_hooks_is_refused():
    with pytest.raises(RuntimeError, match=r"no_grad.*PrivateRun"):
        setup().model.disable_hooks()
