"""Private training with Accelerate, stopped halfway and resumed.

python examples/with_accelerate.py
"""

import tempfile
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lsops

EPOCHS, DELTA = 4, 1e-5


def points(count: int, seed: int) -> TensorDataset:
    inputs = torch.randn(count, 20, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def train(checkpoint: Path, until_epoch: int) -> None:
    accelerator, engine = Accelerator(), lsops.privacy.PrivacyEngine()
    model = accelerator.prepare(nn.Linear(20, 2))  # first, so that the engine sees any DDP
    _, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
        data_loader=DataLoader(points(2000, seed=0), batch_size=200),
        target_epsilon=2.0,
        target_delta=DELTA,
        epochs=EPOCHS,
        max_grad_norm=1.0,
        wrap_model=False,
    )
    optimizer = accelerator.prepare(optimizer)  # not the loader, which is sharded already
    if checkpoint.exists():
        accelerator.load_state(checkpoint)  # the optimizer's state holds the spent budget

    for _ in range(engine.steps // len(loader), until_epoch):
        for batch in loader:
            x, y = (tensor.to(accelerator.device) for tensor in batch)
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
        accelerator.save_state(checkpoint)

    x, y = points(1000, seed=1).tensors  # public
    with torch.no_grad():
        accuracy = (model(x.to(accelerator.device)).argmax(1).cpu() == y).float().mean()
    epsilon = engine.get_epsilon(DELTA)
    accelerator.print(f"{engine.steps} steps, accuracy {accuracy:.1%}, epsilon {epsilon:.3f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder, "checkpoint"), until_epoch=EPOCHS // 2)
        train(Path(folder, "checkpoint"), until_epoch=EPOCHS)


if __name__ == "__main__":
    main()
