"""sequence_cross_entropy is torch's loss, taken on one example at a time."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from lsops.privacy import sequence_cross_entropy


@pytest.mark.parametrize("shift", [False, True])
def test_each_example_has_its_own_mean(shift):
    logits, labels = torch.randn(3, 5, 7, dtype=torch.float64), torch.randint(7, (3, 5))
    labels[1, 3:] = labels[2] = -1
    options = {"ignore_index": -1, "label_smoothing": 0.1}
    each = [
        cross_entropy(logits[i, : 5 - shift], labels[i, int(shift) :], **options) for i in (0, 1)
    ]
    each = torch.tensor([*each, 0.0], dtype=torch.float64)  # the last example has no target
    for reduction, expected in ("none", each), ("sum", each.sum()), ("mean", each.mean()):
        found = sequence_cross_entropy(logits, labels, shift=shift, reduction=reduction, **options)
        torch.testing.assert_close(found, expected)


def test_classes_must_come_last():
    with pytest.raises(ValueError, match=r"got \(3, 7, 5\) and \(3, 5\)"):
        sequence_cross_entropy(torch.randn(3, 7, 5), torch.randint(7, (3, 5)))


@pytest.mark.parametrize("shift", [False, True])
def test_bytes_serve_as_labels(shift):
    logits, labels = torch.randn(2, 3, 256), torch.tensor([[1, 2, 3], [5, 156, 8]])
    found, expected = (
        sequence_cross_entropy(logits, y, shift=shift) for y in (labels.byte(), labels)
    )
    assert found == expected
