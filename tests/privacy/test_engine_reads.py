"""What the loop reads from its batch is refused where it reaches the loss, and only there."""

import argparse
import math
import sys
import types

import numpy as np
import pytest
import torch
from test_engine_outside import table
from test_engine_scripts import (
    SIZE,
    Cases,
    check_exact,
    check_refused,
    classify,
    each,
    hot,
    mlp,
    start,
)
from torch import nn
from torch.nn import functional as F

ARGS = argparse.Namespace(weight=1 / 3, scale=math.e, smoothing=0.1)
sound, unsound = Cases(), Cases()


class Meter:
    def __init__(self):
        self.total = self.count = self.mean = 0

    def update(self, value, count=1):
        self.total += value * count
        self.count += count
        self.mean = self.total / self.count

    def average(self):
        return self.total / self.count


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta, self.history = 2 / 7, []

    def log(self, name, value):
        self.history.append((name, value))

    def step(self, model, x, y):
        out = model(x)
        loss = F.cross_entropy(out, y)
        self.log("loss", loss.item())
        return loss + self.beta * out.square().mean()


def accuracy(out, y):
    return (out.argmax(1) == y).double().mean().item()


def with_accuracy(model, x, y):
    out = model(x)
    right = accuracy(out, y)
    return F.cross_entropy(out, y) * ARGS.scale, right


@sound
def settings_after_a_log(model, x, y):
    out = model(x / ARGS.scale)
    log = out.mean().item()
    loss = F.cross_entropy(out * ARGS.weight, y, label_smoothing=ARGS.smoothing)
    ARGS.last_loss = loss.item(), log
    return (1 - ARGS.weight) * loss + math.sqrt(ARGS.weight) * out.square().mean()


@sound
def a_module_s_attribute_after_its_log(model, x, y):
    return Task().step(model, x, y)


@sound
def meters(model, x, y):
    meter, out = Meter(), model(x)
    meter.update(accuracy(out, y), len(y))
    return (out * ARGS.scale - hot(y)).square().mean() * ARGS.weight


@sound
def a_loss_that_comes_with_a_metric(model, x, y):
    loss, right = with_accuracy(model, x, y)
    results = {"loss": loss * ARGS.weight, "accuracy": right}
    return results["loss"] / ARGS.scale


@sound
def a_progress_bar(model, x, y):
    class Bar(list):
        def set_postfix(self, **values):
            pass

    bar = Bar([(x, y)])
    for index, batch in enumerate(bar, 1):
        loss = classify(model, batch)
        bar.set_postfix(loss=loss.item())
        loss = loss * (index / ARGS.scale)
    return loss


@sound
def guards(model, x, y):
    losses, is_rare = each(model(x), y), y == 1
    loss = losses.mean()
    if is_rare.any():
        loss = loss + ARGS.weight * (losses * is_rare).mean()
    if is_rare.sum() > 0 and not math.isnan(loss.item()):
        loss = loss + ARGS.scale * losses[is_rare].sum() / len(y)
    if torch.isfinite(loss):
        loss = loss * ARGS.weight
    if loss > 1e9:
        raise OverflowError
    return loss


@sound
def the_size_from_an_array(model, x, y):
    labels = y.numpy()
    return each(model(x), y).sum() / len(labels)


@sound
def labels_that_come_back(model, x, y):
    labels = torch.from_numpy(y.numpy())
    return 0.5 * F.cross_entropy(model(x), labels)


@sound
def the_width_of_picked_rows(model, x, y):
    picked = model(x)[y < 2]
    return picked.sum() / math.sqrt(picked.shape[-1]) / picked.size(1) / len(y)


@sound
def names_that_a_log_has_used_too(model, x, y):
    out, state = model(x), {"step": 3, "running": 0.0}
    losses = {"main": F.cross_entropy(out, y), "small": out.square().mean()}
    state["running"] += sum({k: v.item() for k, v in losses.items()}.values())
    weights = {"main": 1.0, "small": state["step"] / 7}
    return sum(weights[k] * v for k, v in losses.items())


@sound
def a_test_for_divergence(model, x, y):
    loss, history = classify(model, (x, y)), []
    history.append(loss.item())
    is_fine = math.isfinite(loss.item())
    if loss.item() > 1e4:
        raise OverflowError
    elif is_fine:
        loss = loss * (len(history) / 7)
    return loss


@sound
def a_distribution_that_checks_its_arguments(model, x, y):
    out = model(x)
    return -torch.distributions.Normal(out, out.exp(), validate_args=True).log_prob(hot(y)).mean()


@sound
def other_spellings_of_a_guard(model, x, y):
    losses, is_rare = each(model(x), y), y == 1
    loss, count = losses.mean(), int(is_rare.sum())
    for has_any in count, is_rare.sum() >= 1:
        if has_any:
            loss = loss + ARGS.scale * (losses * is_rare).mean()
    if is_rare.sum() > 1e-8:
        loss = loss + ARGS.scale * (losses * is_rare).mean()
    return loss


@sound
def a_logger_s_settings_and_a_counter_beside_a_total(model, x, y):
    task, loss, total, count = Task(), classify(model, (x, y)), 0.0, 0
    task.log("loss", loss.item())
    total, count = total + loss.item(), count + 1
    return loss * task.beta * min(1, count / 7)


@sound
def early_exits_that_leave_out_nothing(model, x, y):
    losses, is_rare = each(model(x), y), y == 1
    if losses.mean() > 1e4:
        return None
    if is_rare.sum() < 1:
        return losses.mean()
    return losses.mean() + ARGS.scale * (losses * is_rare).mean()


@sound
def a_log_within_a_block_and_a_choice_by_a_setting(model, x, y):
    with torch.autocast("cpu", enabled=False):
        try:
            out = model(x)
        except MemoryError:
            out = model(x[:1])
        if out.max().item() > -1e3:
            ARGS.is_alive = True
    if y.sum() >= 0 or ARGS.weight:
        ARGS.seen = [int(label) for label in y]
    return F.cross_entropy(out, y) * (ARGS.scale if ARGS.smoothing else ARGS.weight)


@sound
def guards_with_two_tests(model, x, y):
    assert y.min() >= 0 and y.max() < 3  # noqa: PT018
    if x.min() < -100 or x.max() > 100:
        raise OverflowError
    loss = classify(model, (x / 2, y))
    if loss.item() < 1e4:
        loss = loss * 2
    else:
        sys.exit("diverged")
    return loss


@sound
def a_log_in_both_ways_before_the_end(model, x, y):
    losses = each(model(x), y)
    if losses.mean().item() < 1e4:
        ARGS.stale = 0
    else:
        ARGS.stale = 1
    return losses.mean()


@sound
def a_weight_that_is_assigned_beside_a_log(model, x, y):
    loss = classify(model, (x, y))
    ARGS.log, weight, _, _ = loss.item(), ARGS.weight, x, y
    return loss * weight


@unsound
def a_branch_that_ends_a_helper(model, x, y):
    def prepare(batch):
        if batch["x"].max() > 1:
            batch["x"] = batch["x"] / 255

    prepare(batch := {"x": x})
    return classify(model, (batch["x"], y))


@unsound
def a_branch_that_ends_a_loop(model, x, y):
    for _ in range(2):
        if x.max() > 1:
            x = x / 2
    return classify(model, (x, y))


@unsound
def a_branch_on_a_flag(model, x, y):
    is_large = x.max().item() > 1
    if is_large:
        x = x / 255
    return classify(model, (x, y))


@unsound
def a_count_from_a_generator(model, x, y):
    count = sum(int((y == label).sum()) for label in (1, 2))
    return classify(model, (x, y)) * count


@unsound
def an_early_exit(model, x, y):
    if x.max() <= -9:
        return classify(model, (x, y))
    return classify(model, (x / 255, y))


@unsound
def the_second_half_of_an_or(model, x, y):
    if x.max() > 1 or ARGS.smoothing > 1:
        x = x / 255
    return classify(model, (x, y))


@unsound
def a_constant_that_a_test_picks(model, x, y):
    return classify(model, (x, y)) * (2.0 if (y == 1).any() else 1.0)


@unsound
def a_count_from_a_comprehension(model, x, y):
    counts = [int((y == label).sum()) for label in range(3)]
    return classify(model, (x, y)) / counts[1]


@unsound
def a_value_that_is_assigned_beside_another(model, x, y):
    top, _ = int(x.abs().max()), 3
    return classify(model, (x / top, y))


@unsound
def the_rarest_class(model, x, y):
    losses, rare = each(model(x), y), torch.bincount(y).argmin().item()
    return torch.where(y == rare, 5 * losses, losses).mean()


@unsound
def a_branch_on_an_array(model, x, y):
    if x.numpy().min() < 0:
        x = (x + 1) / 2
    return classify(model, (x, y))


@unsound
def a_weight_on_the_whole_loss(model, x, y):
    return classify(model, (x, y)) * (1 + y.numpy().mean())


@unsound
def a_round_number(model, x, y):
    return classify(model, (x / math.ceil(x.abs().max().item()), y))


@unsound
def a_small_count(model, x, y):
    rare = y.tolist().count(2)
    return classify(model, (x, y)) / max(rare, 1)


@unsound
def a_statistic_of_the_outputs(model, x, y):
    losses = each(model(x), y)
    limit = float(np.percentile(losses.detach().numpy(), 80))
    return losses.clamp(max=limit).mean()


@unsound
def a_branch(model, x, y):
    if x.max() > 1:
        x = x / 255
    return classify(model, (x, y))


@unsound
def a_branch_between_losses(model, x, y):
    out, share = model(x), (y == 1).double().mean().item()
    return F.cross_entropy(out, y) if share < 0.99 else F.multi_margin_loss(out, y)


@unsound
def a_branch_between_calls(model, x, y):
    out = model(x) if x.std() < 100 else model(-x)
    return F.cross_entropy(out, y)


@unsound
def a_weight_that_a_branch_sets(model, x, y):
    weight = 1.0
    if y.numpy().mean() > 0.1:
        weight = 2.0
    return classify(model, (x, y)) * weight


@unsound
def a_meter_s_attribute(model, x, y):
    meter, loss = Meter(), classify(model, (x, y))
    meter.update(loss.item())
    return loss / (meter.mean + 1)


@unsound
def a_meter_s_method(model, x, y):
    tools, loss = types.SimpleNamespace(meter=Meter()), classify(model, (x, y))
    tools.meter.update(loss.item())
    return loss / (tools.meter.average() + 1)


@unsound
def a_criterion_with_the_batch_s_weights(model, x, y):
    weights = torch.zeros(3).double()
    for label in y.tolist():
        weights[label] += 1
    criterion = nn.BCEWithLogitsLoss(pos_weight=SIZE / (1 + weights))
    return criterion(model(x), hot(y))


@unsound
def a_criterion_that_is_given_weights(model, x, y):
    criterion = nn.BCEWithLogitsLoss()
    criterion.pos_weight = torch.from_numpy(SIZE / (1 + np.bincount(y.numpy(), minlength=3)))
    return criterion(model(x), hot(y))


@pytest.mark.parametrize("loss", sound)
def test_a_read_that_stays_out_of_the_loss(loss):
    check_exact(lambda model, batch: loss(model, *batch), data=table)


@pytest.mark.parametrize("loss", unsound)
def test_a_read_that_reaches_the_loss(loss):
    text = check_refused("out of torch|was read", lambda m, batch: loss(m, *batch), data=table)
    assert "test_engine_reads.py" in text


@pytest.mark.parametrize(
    "lines",
    [
        "if x.max() > 1: x = x / 255",
        "x = x / int(x.abs().max().item())",
    ],
)
def test_code_that_has_no_source(lines):
    def loss(model, batch):
        names = {"model": model, "x": batch[0], "y": batch[1], "F": F}
        exec(f"{lines}\nloss = F.cross_entropy(model(x), y)", names)
        return names["loss"]

    check_refused("out of torch", loss, data=table)


def test_guards_that_leave_the_batch_s_loop():
    engine, model, optimizer, loader = start(mlp(), table())
    while engine.steps < 2:
        for x, y in loader:
            if x.min() < -100 and x.max() > 100:
                continue
            loss = classify(model, (x / 2, y))
            if loss.item() > 1e4:
                break
            (loss * 2).backward()
            optimizer.step()
    assert (engine.steps, engine.report(1e-5).doubts) == (2, ())


def test_a_backward_pass_in_each_way_of_a_test():
    def train(loss):
        if loss.item() > 0.1:
            (loss * 0.1).backward()
        else:
            loss.backward()

    check_refused("branches on it", lambda model, batch: train(classify(model, batch)), data=table)
