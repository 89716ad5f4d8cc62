import dataclasses
import json
import math
import re
from pathlib import Path

import pytest
import torch

from bench.studies import _study
from bench.studies.__main__ import main
from bench.studies._context import Context
from bench.studies._tuning import tune
from examples.support import data

CALLS = []
STOP_AT = []


@dataclasses.dataclass(frozen=True)
class Settings:
    runs: int = 3
    scales: tuple[float, ...] = (1.0,)


def draw(context, *, run, settings=None):
    if run in STOP_AT:
        raise KeyboardInterrupt
    CALLS.append(run)
    return torch.rand(()).item()


def other_draw(context, *, run, settings):
    return draw(context, run=run)


def run_toy(context, settings):
    draws = context.runs("toy", draw, [{"run": run} for run in range(settings.runs)])
    return {"draws": draws, "diverged": math.nan}


TOY = _study.Study(
    "toy", Settings(), Settings(5), run_toy, lambda figure, out: figure.gca().plot(out["draws"])
)


@pytest.fixture(autouse=True)
def _clean(monkeypatch, tmp_path):
    CALLS.clear()
    STOP_AT.clear()
    monkeypatch.chdir(tmp_path)
    find = _study.find
    monkeypatch.setattr(_study, "find", lambda name: TOY if name == "toy" else find(name))


def test_the_command_lists_the_studies_that_the_docs_run(capsys):
    main([])
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    pages = [Path(__file__).parents[2] / "docs" / name for name in ("results.md", "ntk.md")]
    text = "".join(page.read_text("utf-8") for page in pages)
    commands = re.findall(r"(?:bench\.studies|\$study)((?: [a-z][\w-]+)+)", text)
    assert listed == set("".join(commands).split())


def test_an_interrupted_study_goes_on_and_ends_as_an_unbroken_one(tmp_path):
    STOP_AT.append(2)
    with pytest.raises(SystemExit, match="130"):
        main(["toy", "--full"])
    STOP_AT.clear()
    main(["toy", "--full"])
    assert CALLS == [0, 1, 2, 3, 4]
    main(["toy", "--set", "runs=5", "--out", "unbroken"])

    out = tmp_path / "out/studies/mnist-5k-full"
    assert (out / "toy.json").read_text() == (tmp_path / "unbroken/toy.json").read_text()
    record = json.loads((out / "toy.json").read_text())
    assert record["settings"] == {"runs": 5, "scales": [1.0]}
    assert len(set(record["results"]["draws"])) == 5
    assert record["results"]["diverged"] is None
    assert (out / "toy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "change", [None, "seed", "data", "device", "fresh", "function", "argument", "damage"]
)
def test_a_kept_run_is_reused_only_if_nothing_changed(tmp_path, change):
    context, call = Context(data.load(), tmp_path), {"run": 0, "settings": Settings()}
    context.runs("first", draw, [call])
    changes = {
        "seed": 1,
        "data": data.load().head(9, 9),
        "device": torch.device("meta"),
        "fresh": 1,
    }
    if change in changes:
        context = dataclasses.replace(context, **{change: changes[change]})
    if change == "argument":
        call["settings"] = Settings(scales=(2.0,))
    if change == "damage":
        next(tmp_path.glob("runs/*.json")).write_text('{"resu')
    context.runs("second", other_draw if change == "function" else draw, [call])
    assert len(CALLS) == (2 if change else 1)


def test_a_run_that_could_hide_settings_is_refused(tmp_path):
    context = Context(data.load(), tmp_path)
    with pytest.raises(TypeError, match="module-level"):
        context.runs("closure", lambda context: 0, [{}])
    with pytest.raises(TypeError, match="JSON values, got a Tensor"):
        context.runs("tensor", draw, [{"run": torch.zeros(())}])


def test_set_keeps_each_settings_type():
    changed = _study.override(Settings(), ["runs=7", "scales=2,1e-3"])
    assert repr(changed) == "Settings(runs=7, scales=(2.0, 0.001))"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "no study 'nothing'"),
        ("toy --set rusn=2", "runs, scales; got 'rusn=2'"),
        ("toy --set runs=0", "runs must be finite and at least 1"),
        ("toy --set runs=2.5", "runs takes values of type int"),
        ("toy --set scales=1,-1", "scales must be finite and at least 0"),
        ("toy --device cuda:99", "torch sees"),
        ("toy --device gpu", "--device must be"),
        ("toy --data nowhere", "train-images-idx3-ubyte is missing"),
    ],
)
def test_bad_arguments_are_explained_before_any_run(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
    assert CALLS == []


def test_tuning_grows_the_grid_until_the_best_is_inside():
    peaks = {"above": 16.0, "below": 0.25, "middle": 1.0}

    def score(trials):
        return [-abs(math.log(value / peaks[method])) for method, value in trials]

    tuned = tune(score, dict.fromkeys(peaks, 1.0))
    for method, peak in peaks.items():
        assert tuned[method]["best"] == peak
        assert tuned[method]["grid"][0] < peak < tuned[method]["grid"][-1]
        assert tuned[method]["interior"]


def test_tuning_walks_down_from_divergence_and_admits_an_edge():
    def score(trials):
        return [math.nan if value > 0.1 else value for _, value in trials]

    assert tune(score, {"a": 1.0})["a"]["best"] == 0.0625
    assert not tune(score, {"a": 1e-6}, rounds=3)["a"]["interior"]
