"""Private training with Lightning, stopped halfway and resumed.

python examples/with_lightning.py
"""

import tempfile
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lsops

EPOCHS, DELTA = 4, 1e-5


def points(count: int, seed: int) -> TensorDataset:
    inputs = torch.randn(count, 20, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net, self.engine = nn.Linear(20, 2), lsops.privacy.PrivacyEngine()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        _, optimizer, self.loader = self.engine.make_private_with_epsilon(
            module=self.net,
            optimizer=torch.optim.SGD(self.net.parameters(), lr=0.5, momentum=0.5),
            data_loader=DataLoader(points(2000, seed=0), batch_size=200),
            target_epsilon=2.0,
            target_delta=DELTA,
            epochs=EPOCHS,
            max_grad_norm=1.0,
            wrap_model=False,
        )
        return optimizer

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self.net(x), y)  # not logged: it has no noise


def train(checkpoint: Path, until_epoch: int) -> None:
    module = Classifier()
    trainer = lightning.Trainer(
        max_epochs=until_epoch, devices=1, logger=False, enable_checkpointing=False
    )
    # The optimizer's state in the checkpoint holds the spent budget.
    trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)

    x, y = points(1000, seed=1).tensors  # public
    with torch.no_grad():
        accuracy = (module.net(x).argmax(1) == y).float().mean()
    epsilon = module.engine.get_epsilon(DELTA)
    print(f"{module.engine.steps} steps, accuracy {accuracy:.1%}, epsilon {epsilon:.3f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder, "run.ckpt"), until_epoch=EPOCHS // 2)
        train(Path(folder, "run.ckpt"), until_epoch=EPOCHS)


if __name__ == "__main__":
    main()
