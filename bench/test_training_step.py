"""A whole iteration: forward, backward and step."""

import opacus
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import lsops
from examples.support import models

MODELS = {
    "logistic regression": (models.logistic, 256),
    "MLP": (models.mlp, 64),
    "LeNet-5": (models.lenet5, 256),
}


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook", "ignore:from here on")
@pytest.mark.parametrize("contender", ["lsops", "Opacus", "not private"])
@pytest.mark.parametrize("mode", ["hooks", "ghost"])
@pytest.mark.parametrize("name", MODELS)
def test_training_step(timed, device, name, mode, contender):
    build, batch = MODELS[name]
    model = build().to(device)
    images = torch.randn(batch, 1, 28, 28, device=device)
    labels = torch.randint(10, (batch,), device=device)
    criterion = torch.nn.CrossEntropyLoss()
    if contender == "lsops":
        optimizer, engine = lsops.optim.LSSGD(model.parameters()), lsops.privacy.PrivacyEngine
    else:
        optimizer, engine = torch.optim.SGD(model.parameters(), fused=True), opacus.PrivacyEngine
    if contender != "not private":
        model, optimizer, *rest = engine().make_private(
            module=model,
            optimizer=optimizer,
            criterion=criterion,
            data_loader=DataLoader(TensorDataset(torch.zeros(100 * batch)), batch_size=batch),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
        criterion = rest[0] if mode == "ghost" else criterion

    def iteration():
        optimizer.zero_grad(set_to_none=True)
        criterion(model(images), labels).backward()
        optimizer.step()

    timed(f"iteration, {name}, {mode}", contender, iteration)
