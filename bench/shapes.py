"""The shapes of the ResNets' parameters."""

Shape = tuple[int, ...]


def _layer(inputs: int, outputs: int, kernel: int) -> list[Shape]:
    """A convolution, and the scale and shift of its normalization."""
    return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]


def _resnet(blocks: tuple[int, ...], bottleneck: bool) -> list[Shape]:
    shapes, inputs = _layer(3, 64, 7), 64
    for stage, count in enumerate(blocks):
        width = 64 << stage
        outputs = 4 * width if bottleneck else width
        for _ in range(count):
            shapes += _layer(inputs, width, 1 if bottleneck else 3) + _layer(width, width, 3)
            if bottleneck:
                shapes += _layer(width, outputs, 1)
            if inputs != outputs:
                shapes += _layer(inputs, outputs, 1)
            inputs = outputs
    return [*shapes, (1000, inputs), (1000,)]


RESNETS = {
    "ResNet-18": _resnet((2, 2, 2, 2), bottleneck=False),
    "ResNet-50": _resnet((3, 4, 6, 3), bottleneck=True),
}
