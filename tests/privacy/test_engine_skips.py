"""A batch that the loop skips for its data voids the count. One skipped for its place does not."""

import contextlib
import math

import pytest
import torch
from test_engine_scripts import Cases, classify, mlp, start

import lsops

by_data, harmless = Cases(), Cases()


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def is_bad(loss):
    return math.isnan(loss.item())


@by_data
def a_loss_that_is_not_finite(model, optimizer, loader):
    for batch in loader:
        loss = classify(model, batch)
        if not torch.isfinite(loss):
            continue
        update(optimizer, loss)


@by_data
def a_value_in_a_variable(model, optimizer, loader):
    for batch in loader:
        optimizer.zero_grad()
        loss = classify(model, batch)
        loss.backward()
        value = loss.item()
        if value < 10:
            optimizer.step()


@by_data
def a_test_in_a_helper(model, optimizer, loader):
    for batch in loader:
        loss = classify(model, batch)
        if is_bad(loss):
            continue
        update(optimizer, loss)


@by_data
def a_step_function_that_returns(model, optimizer, loader):
    def train(batch):
        if batch[0].isnan().any():
            return
        update(optimizer, classify(model, batch))

    for batch in loader:
        train(batch)


@by_data
def short_batches(model, optimizer, loader):
    for x, y in loader:
        if x.shape[0] < 10:
            continue
        update(optimizer, classify(model, (x, y)))


@by_data
def a_flag(model, optimizer, loader):
    for batch in loader:
        loss, is_skipped = classify(model, batch), False
        if loss.isnan():
            is_skipped = True
        if not is_skipped:
            update(optimizer, loss)


@by_data
def an_error_that_is_caught(model, optimizer, loader):
    for batch in loader:
        with contextlib.suppress(AssertionError):
            loss = classify(model, batch)
            assert loss.isfinite()
            update(optimizer, loss)


@by_data
def a_generator_that_filters(model, optimizer, loader):
    for batch in (batch for batch in loader if not batch[0].isnan().any()):
        update(optimizer, classify(model, batch))


@by_data
def a_filter(model, optimizer, loader):
    for batch in filter(lambda batch: len(batch[0]) >= 10, loader):
        update(optimizer, classify(model, batch))


@harmless
def a_generator_with_a_guard_and_a_skip_by_place(model, optimizer, loader):
    def batches(seen=0):
        for x, y in loader:
            seen += len(x)
            if len(x) > 0:
                yield x, y

    for index, batch in enumerate(batches()):
        if index % 2:
            update(optimizer, classify(model, batch))


@harmless
def batches_that_come_with_their_size(model, optimizer, loader):
    for index, (batch, _) in enumerate(map(lambda batch: [batch, len(batch[1])], loader)):  # noqa: C417
        if index > 2:
            update(optimizer, classify(model, batch))


@harmless
def a_guard_beside_a_skip_by_place(model, optimizer, loader):
    for index, (x, y) in enumerate(loader):
        if len(x) == 0:
            continue
        if index % 2:
            continue
        update(optimizer, classify(model, (x, y)))
        if len(x) > 3:
            optimizer.zero_grad()


@harmless
def guards_that_never_skip(model, optimizer, loader):
    for x, y in loader:
        loss = classify(model, (x, y))
        if len(x) == 0 or loss.item() < 0:
            continue
        update(optimizer, loss)


@harmless
def every_other_batch_with_a_log_of_all(model, optimizer, loader):
    best = math.inf
    for index, batch in enumerate(loader):
        loss = classify(model, batch)
        if loss.item() < best:
            best = loss.item() / len(batch[0])
        if index % 2:
            continue
        update(optimizer, loss)


@harmless
def passes_that_end_at_a_fixed_step(model, optimizer, loader):
    for _ in range(2):
        for index, batch in enumerate(loader):
            loss = classify(model, batch)
            if loss.item() < 0:
                continue
            if index == 3:
                break
            update(optimizer, loss)


@harmless
def a_resume_that_skips_ahead(model, optimizer, loader):
    for index, batch in enumerate(loader):
        if index < 3:
            continue
        update(optimizer, classify(model, batch))


def trained(loop, **options):
    x = torch.randn(200, 4).double()
    x[::25] = math.nan
    data = list(zip(x, torch.arange(200) % 3, strict=True))
    options |= {"noise_multiplier": 1.0, "noise": lsops.NoiseStream(0)}
    engine, *objects = start(mlp(), data, batch=10, **options)
    loop(*objects)
    return engine


@pytest.mark.parametrize("loop", by_data)
def test_a_batch_that_is_skipped_for_its_data(loop):
    with pytest.warns(UserWarning, match=r"got no step .* at .*test_engine_skips\.py:\d+"):
        engine = trained(loop)
    with pytest.warns(UserWarning, match="got no step"):
        assert engine.get_epsilon(1e-5) == math.inf


@pytest.mark.parametrize("loop", harmless)
def test_a_batch_that_is_skipped_for_its_place(loop):
    assert trained(loop).get_epsilon(1e-5) < math.inf


@pytest.mark.filterwarnings("ignore:.*poisson_sampling=False")
def test_the_size_of_a_fixed_batch_is_public():
    def loop(model, optimizer, loader):
        for index, (x, y) in enumerate(loader):
            if len(x) < 10 * (index % 3):
                continue
            update(optimizer, classify(model, (x, y)))

    assert trained(loop, poisson_sampling=False).get_epsilon(1e-5) < math.inf
