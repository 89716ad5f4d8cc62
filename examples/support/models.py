"""Classifiers from (batch, 1, 28, 28) images to 10 logits."""

from torch import nn


def logistic() -> nn.Sequential:
    """Softmax regression, which starts from zero: 7,850 parameters."""
    linear = nn.Linear(784, 10)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(nn.Flatten(), linear)


def mlp() -> nn.Sequential:
    """784-1024-256-10 with ReLUs: 1,068,810 parameters."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 1024),
        nn.ReLU(),
        nn.Linear(1024, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


def lenet5() -> nn.Sequential:
    """LeNet-5 with ReLUs and max pooling: 61,706 parameters."""
    return nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(400, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, 10),
    )


def tanh_cnn() -> nn.Sequential:
    """The network that Tramer and Boneh train privately on pixels: 26,010 parameters.

    Pooling before each tanh computes the same function as after it, in less time.
    """
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2),
        nn.MaxPool2d(2, stride=1),
        nn.Tanh(),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.MaxPool2d(2, stride=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )


def small_cnn() -> nn.Sequential:
    """Two strided convolutions with tanh, small enough for private training: 5,698 parameters."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 8, stride=2),
        nn.Tanh(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(400, 10),
    )
