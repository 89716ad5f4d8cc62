"""An Opacus script, moved over: the two marked lines are all that changed.

python examples/from_opacus.py
"""

import sys
from pathlib import Path

from torch import nn
from torch.utils.data import DataLoader

from lsops.optim import LSSGD  # was: from torch.optim import SGD
from lsops.privacy import PrivacyEngine  # was: from opacus import PrivacyEngine

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.support import data, models
from examples.support.training import DELTA, accuracy

EPOCHS = 3


def main() -> None:
    mnist = data.load()
    model = models.logistic()
    criterion = nn.CrossEntropyLoss()
    engine = PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=LSSGD(model.parameters(), lr=0.5),
        criterion=criterion,
        data_loader=DataLoader(mnist.train.dataset(), batch_size=250),
        target_epsilon=2.0,
        target_delta=DELTA,
        epochs=EPOCHS,
        max_grad_norm=1.0,
    )
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
    print(f"accuracy {accuracy(model, mnist.test):.1f}%, epsilon {engine.get_epsilon(DELTA):.3f}")


if __name__ == "__main__":
    main()
