"""Lightning and Accelerate fetch batches ahead, and save nothing but the optimizer's state."""

import pytest
import torch
from counting import Counting, doubts
from private_support import dataset, network
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lsops.optim import LSSGD
from lsops.privacy import PrivacyEngine
from optional import require


def classifier(in_parts=False):
    """The recipe of docs/own-loop.md."""

    class Classifier(require("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.engine = network(), PrivacyEngine()
            self.automatic_optimization = not in_parts

        def configure_optimizers(self):
            _, optimizer, self.loader = self.engine.make_private(
                module=self.net,
                optimizer=LSSGD(self.net.parameters(), lr=0.1),
                data_loader=DataLoader(dataset(), batch_size=8),
                noise_multiplier=1.0,
                max_grad_norm=1.0,
                wrap_model=False,
            )
            return optimizer

        def train_dataloader(self):
            return self.loader

        def training_step(self, batch, index):
            if not in_parts:
                loss = cross_entropy(self.net(batch[0].clone()), batch[1])
                self.log("loss", loss)
                return loss
            self.optimizers().zero_grad()
            for x, y in zip(*(tensor.split(3) for tensor in batch), strict=True):
                self.manual_backward(cross_entropy(self.net(x), y))
            self.optimizers().step()
            return None

    return Classifier()


def fit(epochs, resume=None, in_parts=False):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = require("lightning").Trainer(
        max_epochs=epochs, accelerator="cpu", enable_checkpointing=False, **quiet
    )
    module = classifier(in_parts)
    trainer.fit(module, ckpt_path=resume)
    return trainer, module.engine


def test_lightning_counts_each_step_once_across_a_resume(tmp_path):
    trainer, engine = fit(2)
    assert (engine.steps, doubts(engine)) == (10, [])
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    _, engine = fit(3, tmp_path / "run.ckpt")
    assert (engine.steps, doubts(engine)) == (15, [])


def test_lightning_takes_every_step_of_batches_that_are_worked_in_parts():
    _, engine = fit(3, in_parts=True)
    assert (engine.steps, doubts(engine)) == (15, [])


@pytest.mark.parametrize("copies", [False, True])
def test_accelerate_counts_each_step_once_across_a_resume(copies, tmp_path):
    accelerate = require("accelerate")
    for steps in 6, 10:
        accelerator, run = accelerate.Accelerator(cpu=True), Counting(copies=copies, seed=None)
        parts = accelerator.prepare(run.model, run.optimizer, run.loader)
        run.model, run.optimizer, loader = parts
        if steps > 6:
            accelerator.load_state(tmp_path)
            loader = accelerator.skip_first_batches(loader, 2)
        run.train(loader)
        accelerator.save_state(tmp_path)
        assert (run.engine.steps, run.doubts) == (steps, [])
    assert torch.stack(run.releases).max() == 1
