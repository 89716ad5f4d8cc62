"""The benchmark of a whole iteration runs. Its times are not judged."""

import argparse
import json
import warnings

import pytest
import torch

from bench import iteration, workloads


def test_it_reports_every_contender(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(iteration, "TURN_SECONDS", 1e-9)
    out = tmp_path / "iteration.json"
    flags = f"--tiny --models lenet --seconds 0 --threads {torch.get_num_threads()}"
    with warnings.catch_warnings():
        iteration.main([*flags.split(), "--out", str(out)])
    found = json.loads(out.read_text())["lenet"]
    assert found["rounds"] == iteration.LEAST_ROUNDS
    assert found["opacus_mode"] in ("hooks", "ghost")
    printed = capsys.readouterr()
    assert "fails" not in printed.err
    assert f"| {found['time']:.2f} (1: " in printed.out
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("from_loader", [False, True])
def test_the_model_gets_a_new_batch_only_if_asked(from_loader, monkeypatch):
    work, inputs = workloads.build("logistic", tiny=True), []
    work.model.register_forward_pre_hook(lambda model, args: inputs.append(args[0]))
    monkeypatch.setattr(workloads, "build", lambda *args, **kwargs: work)
    args = argparse.Namespace(batch=5, tokens=1, tiny=True, device="cpu", from_loader=from_loader)
    contender = iteration.prepare("logistic", "ordinary", args)
    contender.fetch()
    contender.iteration()
    assert torch.equal(inputs[0], work.x)
    assert (inputs[0] is not work.x) == from_loader


def test_the_interval_of_a_median_comes_from_order_statistics():
    # Of 100 draws, the 41st to the 60th hold the median with a chance of about 95%.
    assert iteration.uncertainty(range(100, 0, -1)) == pytest.approx((60 - 41) / 2 / 50.5)
