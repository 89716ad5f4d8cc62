"""Private training on per-example gradients from ``torch.func``, with no hooks on the model.

python examples/torch_func.py
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

import lsops

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.support import data, models
from examples.support.training import DELTA, accuracy

EPOCHS = 3


def main() -> None:
    mnist = data.load()
    model = models.logistic()
    engine = lsops.privacy.PrivacyEngine()
    _, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=lsops.optim.LSSGD(model.parameters(), lr=0.5),
        data_loader=DataLoader(mnist.train.dataset(), batch_size=250),
        target_epsilon=2.0,
        target_delta=DELTA,
        epochs=EPOCHS,
        max_grad_norm=1.0,
        grad_sample_mode="no_op",  # the engine samples and accounts; the gradients are ours
    )

    def loss_of_one(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        logits = torch.func.functional_call(model, weights, image.unsqueeze(0))
        return functional.cross_entropy(logits, label.unsqueeze(0))

    gradients = torch.func.vmap(torch.func.grad(loss_of_one), in_dims=(None, 0, 0))
    params = dict(model.named_parameters())
    weights = {name: param.detach() for name, param in params.items()}  # they share memory
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            samples = gradients(weights, images, labels)
            for name, param in params.items():
                param.grad_sample = samples[name]
            optimizer.step()
    print(f"accuracy {accuracy(model, mnist.test):.1f}%, epsilon {engine.get_epsilon(DELTA):.3f}")


if __name__ == "__main__":
    main()
