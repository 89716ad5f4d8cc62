"""ChaCha20 normals against torch's generator."""

import pytest
import torch

import lsops


@pytest.mark.parametrize("contender", ["lsops", "normal_"])
def test_normal(timed, device, contender):
    out = torch.empty(2**24, device=device)
    stream = lsops.NoiseStream(device=device)
    call = out.normal_ if contender == "normal_" else lambda: stream.normal(out.shape, out=out)
    timed("2^24 normal draws", contender, call)
