"""The noise that reaches the parameters."""

import copy
import math
import multiprocessing
import pickle

import pytest
import torch
from private_support import MECHANISMS, STRATEGIES, flat, give, parameters, private, zero_samples
from scipy import stats
from torch.testing import assert_close

import lsops
from lsops import NoiseStream
from lsops.optim import LSSGD

INNER = {
    "fused": lambda params: LSSGD(params, 1, sigma=0),
    "plain": lambda p: torch.optim.SGD(p, 1),
}


def noise_of(optimizer, batch=1):
    """The update that zero gradients give, from parameters at zero."""
    params = optimizer.params
    for param in params:
        param.detach().zero_()
    give(params, zero_samples(params, batch))
    optimizer.step()
    return -flat(params)


def noisy(shapes=((100,),), inner="fused", device="cpu", **options):
    return private(INNER[inner](parameters(*shapes, device=device)), noise_multiplier=1, **options)


@pytest.mark.parametrize("batch", [0, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_update_has_the_stated_deviation(device, mechanism, strategy, batch):
    n, lr, z, bound, size = 200_000, 0.3, 1.7, 0.6, 32
    optimizer = private(
        LSSGD(parameters((n,), device=device), lr, sigma=2.0),
        noise_multiplier=z,
        max_grad_norm=bound,
        expected_batch_size=size,
        mechanism=mechanism,
        strategy=strategy,
        noise=NoiseStream(0, device=device),
    )
    variance = (2 if mechanism == "laplace" else 1) * (lr * z * bound / size) ** 2
    if strategy == "noise_then_smooth":
        variance *= lsops.variance_factor(2.0, n=n)
    assert noise_of(optimizer, batch).std() == pytest.approx(math.sqrt(variance), rel=0.012)


@pytest.mark.parametrize("secure_mode", [False, True])
@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_noise_is_independent_across_elements_tensors_and_steps(
    device, mechanism, inner, secure_mode
):
    n = 40_500  # several tiles, and no whole number of blocks
    optimizer = noisy(
        3 * [(n,)], inner, device, mechanism=mechanism, noise=NoiseStream(1, device=device)
    )
    optimizer._source.secure_mode = secure_mode  # the constructor refuses it beside a seed
    draws = torch.cat([noise_of(optimizer).view(3, n) for _ in range(3)])
    law = stats.norm if mechanism == "gaussian" else stats.laplace
    assert stats.kstest(draws.flatten(), law.cdf).pvalue > 1e-3
    beyond = int((draws.abs() > law.isf(1e-4)).sum())
    assert stats.binomtest(beyond, draws.numel(), 2e-4).pvalue > 1e-3
    # Every pair of tensors and steps at every shift: a reused stretch of noise would show.
    for values in draws, draws.abs() - draws.abs().mean():
        spectra = torch.fft.rfft(values / values.std())
        correlations = torch.fft.irfft(spectra[:, None] * spectra.conj(), n) / n
        correlations[:, :, 0].fill_diagonal_(0)
        assert correlations.abs().max() < 6.5 / math.sqrt(n)


@pytest.mark.parametrize("inner", INNER)
def test_secure_mode_sums_four_draws(device, inner):
    optimizer = noisy([(64,)], inner, device, noise=NoiseStream(2, device=device))
    optimizer._source.secure_mode = True
    four = NoiseStream(2, device=device).normal((4, 64))
    assert_close(noise_of(optimizer), flat([four.sum(0) / 2]), rtol=0, atol=1e-6)


def test_secure_mode_refuses_a_seed():
    assert noise_of(noisy(secure_mode=True, noise=NoiseStream())).all()
    with pytest.raises(ValueError, match="secure_mode refuses a seed"):
        noisy(secure_mode=True, noise=NoiseStream(0))


@pytest.mark.parametrize(("mechanism", "sensitivity"), [("gaussian", 5.0), ("laplace", 7.0)])
def test_per_layer_noise_covers_all_bounds_and_follows_a_new_one(mechanism, sensitivity):
    def run(bound, then=None):
        optimizer = noisy(
            [(9,), (9,)], mechanism=mechanism, max_grad_norm=bound, noise=NoiseStream(0)
        )
        if then is not None:
            optimizer.max_grad_norm = then
        return optimizer.max_grad_norms, noise_of(optimizer).float()

    unit = run(1.0)[1]
    assert_close(run([3.0, 4.0]), ([3.0, 4.0], sensitivity * unit))
    assert_close(run([3.0, 4.0], then=2 * sensitivity), ([6.0, 8.0], 2 * sensitivity * unit))
    assert_close(run(1.0, then=[3.0, 4.0]), ([3.0, 4.0], sensitivity * unit))


@pytest.mark.parametrize("bounds", [(8.0, 1.0), (1.0, 8.0)])
def test_a_bound_that_changes_within_a_batch_gets_the_larger_noise(bounds):
    optimizer = noisy(noise=NoiseStream(0))
    for bound, skip in zip(bounds, (True, False), strict=True):
        optimizer.max_grad_norm = bound
        optimizer.signal_skip_step(skip)
        optimizer.zero_grad()
        update = noise_of(optimizer)
    assert_close(update, 8 * noise_of(noisy(noise=NoiseStream(0))))


def resumed(optimizer, **options):
    successor = noisy(**options)
    successor.load_state_dict(optimizer.state_dict())
    return successor


def test_noise_is_fresh_unless_seeded():
    def first_draws(make_noise):
        torch.manual_seed(0)
        original = noisy(noise=make_noise())
        noise_of(original)
        twins = [
            copy.deepcopy(original),
            pickle.loads(pickle.dumps(original)),
            resumed(original, noise=make_noise()),
            original,
        ]
        return [tuple(noise_of(twin).tolist()) for twin in twins]

    assert len({*first_draws(lambda: None), *first_draws(lambda: None)}) == 8
    assert len({*first_draws(lambda: NoiseStream(5)), *first_draws(lambda: NoiseStream(5))}) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_draws_its_own_noise():
    optimizer = noisy()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(noise_of(optimizer).tolist()))
    child.start()
    sender.close()
    theirs = receiver.recv()
    child.join()
    assert len(theirs) == 100
    assert theirs != noise_of(optimizer).tolist()


def test_the_key_is_in_no_state_pickle_or_repr():
    stream = NoiseStream()
    optimizer = noisy(noise=stream)
    noise_of(optimizer)
    word = stream.state[:1]
    for data in pickle.dumps(optimizer), pickle.dumps(optimizer.state_dict()):
        assert word.numpy().tobytes() not in data
    assert str(word.item()) not in repr(optimizer) + repr(optimizer.state_dict())


def test_a_compiled_step_draws_fresh_noise_and_does_not_recompile(device):
    def run(wrap):
        optimizer = private(
            LSSGD(parameters((50,), device=device), lr=1.0),
            noise_multiplier=1.0,
            noise=NoiseStream(0, device=device),
        )
        (param,) = optimizer.params

        @wrap
        def two_steps(inputs):
            results = []
            for _ in range(2):
                optimizer.zero_grad()
                param.grad_sample = inputs * 2
                optimizer.step()
                results.append(param.detach() + 0)
            return torch.stack(results)

        @wrap
        def one_step(inputs):
            optimizer.zero_grad()
            param.grad_sample = inputs * 2
            optimizer.step()
            return param.detach() + 0

        inputs = torch.zeros(1, 50, device=device)
        results = [*two_steps(inputs), one_step(inputs), one_step(inputs)]
        with torch.compiler.set_stance("fail_on_recompile"):
            for k in range(2, 6):
                optimizer.param_groups[0].update(lr=1 / k, sigma=float(k))
                optimizer.noise_multiplier = optimizer.max_grad_norm = 1 + k / 10
                results.append(one_step(inputs))
        return torch.stack(results)

    torch.compiler.reset()
    compiled = run(lambda function: torch.compile(function, backend="aot_eager"))
    assert torch.equal(compiled, run(lambda function: function))
    assert not torch.allclose(compiled[0], compiled[1] - compiled[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("inner", INNER)
def test_each_replay_of_a_cuda_graph_draws_fresh_noise(inner):
    optimizer, eager = (
        noisy(inner=inner, device="cuda", noise=NoiseStream(0, device="cuda")) for _ in range(2)
    )
    params = optimizer.params
    assert torch.equal(noise_of(optimizer), noise_of(eager))  # the warm-up
    give(params, zero_samples(params))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(3):
        params[0].detach().zero_()
        graph.replay()
        assert torch.equal(-flat(params), noise_of(eager))
