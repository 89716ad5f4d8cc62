"""NoiseStream: its distributions, and who can repeat its draws."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from lsops import NoiseStream

COUNT = 2**21
LAWS = {"normal": stats.norm, "laplace": stats.laplace}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("law", LAWS)
def test_distribution_and_tails(device, law, dtype):
    draws = getattr(NoiseStream(0, device=device), law)(COUNT, 3.0, dtype=dtype).cpu().numpy() / 3
    assert stats.kstest(draws, LAWS[law].cdf).pvalue > 1e-3
    for mass in (1e-2, 1e-3, 1e-4, 1e-5):
        for side in (draws, -draws):
            beyond = int((side > LAWS[law].isf(mass)).sum())
            assert stats.binomtest(beyond, COUNT, mass).pvalue > 1e-3


@pytest.mark.parametrize("law", LAWS)
def test_no_lag_is_correlated(device, law):
    """Every distance at once: neighbours, blocks, tiles and the next call; signs and sizes."""
    draw = getattr(NoiseStream(1, device=device), law)
    draws = torch.cat([draw(2**17 + 5) for _ in range(4)]).cpu().double().numpy()
    for values in (draws, np.abs(draws)):
        power = np.abs(np.fft.rfft(stats.zscore(values))) ** 2
        correlations = np.fft.irfft(power)[1 : len(values) // 2] / len(values)
        assert np.abs(correlations).max() * np.sqrt(len(values)) < 5.8


def test_every_bit_of_a_seed_counts():
    seeds = [0, 1, -1, 2**32, 2**64, 2**300]
    assert len({tuple(NoiseStream(seed).normal(4).tolist()) for seed in seeds}) == len(seeds)
    assert torch.equal(NoiseStream(np.int64(1)).normal(4), NoiseStream(1).normal(4))


def test_an_unseeded_stream_never_repeats():
    stream = NoiseStream()
    saved, resumed = stream.state_dict(), NoiseStream()
    resumed.load_state_dict(saved)
    others = [copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream)), resumed]
    for _ in range(2):
        torch.manual_seed(0)
        others.append(NoiseStream())
    draws = [each.normal(4) for each in (stream, *others)]
    stream.load_state_dict(saved)
    draws.append(stream.normal(4))
    assert len({tuple(draw.tolist()) for draw in draws}) == len(draws)


def test_the_key_is_in_nothing_saved_or_shown():
    stream = NoiseStream()
    for word in stream.state[:4].tolist():
        assert word.to_bytes(8, "little", signed=True)[:6] not in pickle.dumps(stream)
        assert str(word) not in repr(stream) + repr(stream.state_dict())


def test_a_seeded_stream_resumes(device):
    stream, resumed = NoiseStream(5, device=device), NoiseStream(5, device=device)
    stream.normal(100)
    resumed.load_state_dict(stream.state_dict())
    copied = copy.deepcopy(stream)
    expected = stream.laplace(100)
    assert torch.equal(resumed.laplace(100), expected)
    assert torch.equal(copied.laplace(100), expected)


def test_out_is_filled_in_logical_order(device):
    out = torch.full((30, 20), torch.nan, device=device).T
    assert NoiseStream(0, device=device).normal((20, 30), out=out) is out
    assert torch.equal(out, NoiseStream(0, device=device).normal(600).view(20, 30))


def test_scale_zero_and_empty_shapes():
    stream = NoiseStream(0)
    assert stream.normal(5, 0, out=torch.ones(5)).tolist() == [0] * 5
    assert (stream.normal(()).shape, stream.laplace((0, 3)).shape) == ((), (0, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.normal(3, -1), ValueError, "std must be finite and at least 0, got -1"),
        (lambda s: s.laplace(3, torch.nan), ValueError, "scale.*nan"),
        (lambda s: s.normal(3, dtype=torch.int32), TypeError, "dtype"),
        (lambda s: s.normal(3, out=torch.ones(4)), ValueError, "shape"),
        (lambda s: s.normal(3, out=np.ones(3)), TypeError, "tensor"),
        (lambda s: s.normal(3, out=torch.ones(3, device="meta")), ValueError, "device"),
        (lambda s: s.normal(3, dtype=torch.float64, out=torch.ones(3)), TypeError, "dtype"),
        (lambda s: s.load_state_dict({"format_version": 2, "position": 9}), ValueError, "version"),
        (lambda s: torch.vmap(lambda v: v + s.normal(3))(torch.ones(2, 3)), RuntimeError, "vmap"),
        (lambda s: NoiseStream(1.5), TypeError, "seed"),
        (lambda s: NoiseStream(device="meta"), RuntimeError, "meta"),
    ],
)
def test_bad_input_leaves_the_position(call, error, message):
    stream = NoiseStream(0)
    with pytest.raises(error, match=message):
        call(stream)
    assert stream.state_dict()["position"] == 0
