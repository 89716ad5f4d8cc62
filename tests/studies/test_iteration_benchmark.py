"""The benchmark of a whole iteration runs. Its times are not judged."""

import json
import warnings

import pytest
import torch

from bench import iteration, workloads


def test_it_reports_every_contender(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(iteration, "TURN_SECONDS", 1e-9)
    out = tmp_path / "iteration.json"
    flags = f"--tiny --models lenet --seconds 0 --threads {torch.get_num_threads()}"
    flags += " --also people alone engine"
    with warnings.catch_warnings():
        iteration.main([*flags.split(), "--out", str(out)])
    found = json.loads(out.read_text())["lenet"]
    assert found["rounds"] == iteration.LEAST_ROUNDS
    assert found["opacus_mode"] in ("hooks", "ghost")
    assert min(found[kind] for kind in iteration.KINDS[1:]) > 0
    printed = capsys.readouterr()
    assert "fails" not in printed.err
    assert f"| {found['time']:.2f} (1: " in printed.out
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore:units are worked")
@pytest.mark.parametrize("kind", ["ordinary", *iteration.KINDS])
def test_each_iteration_works_all_the_rows_by_its_own_route(kind, monkeypatch):
    work, sizes = workloads.build("logistic", 8), []
    work.model.register_forward_pre_hook(lambda model, args: sizes.append(len(args[0])))
    monkeypatch.setattr(workloads, "build", lambda *args, **kwargs: work)
    args = iteration.options(["--batch", "8", "--tiny"])
    step = iteration.prepare("logistic", kind, args)
    for _ in range(3):
        sizes.clear()
        step()
    assert sizes == ([1] * 10 if kind == "alone" else [8])  # the first and last are run twice


def test_the_interval_of_a_median_comes_from_order_statistics():
    # Of 100 draws, the 41st to the 60th hold the median with a chance of about 95%.
    assert iteration.uncertainty(range(100, 0, -1)) == pytest.approx((60 - 41) / 2 / 50.5)
