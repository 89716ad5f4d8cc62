import functools
import subprocess
import sys

import pytest
import torch

from examples import private_mnist
from examples.support import data, download, models
from examples.support.training import accuracy, train_private


def table(output):
    """Each method's rate, accuracy, epsilon and step time."""
    lines = [line for line in output.splitlines() if line.startswith("DP-")]
    return [[float(cell) for cell in line[20:].split() if cell != "+-"] for line in lines]


@pytest.mark.slow
def test_the_script_trains_both_methods_within_the_budget(tmp_path):
    command = [sys.executable, private_mnist.__file__, "--epochs", "2", "--seed", "0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    sgd, lssgd = table(done.stdout)
    for _, score, epsilon, step in sgd, lssgd:
        assert score > 70
        assert 0.99 <= epsilon <= 1
        assert step > 0
    assert lssgd[0] > 2 * sgd[0]
    assert "2/2" in done.stderr
    assert "Warning" not in done.stderr
    assert (tmp_path / "out/private_mnist.png").read_bytes().startswith(b"\x89PNG")


def test_runs_are_averaged_at_the_given_rates(tmp_path, capsys):
    options = "--epochs 1 --runs 2 --seed 0 --sgd-lr 0.25 --lssgd-lr 0.5 --epsilon 2 --plot"
    private_mnist.main([*options.split(), str(tmp_path / "plot.png")])
    sgd, lssgd = table(capsys.readouterr().out)
    images, scores = data.load(), []
    for seed in 0, 1:
        model = models.logistic()
        train_private(
            model, images.train, sigma=3, lr=0.5, epsilon=2, epochs=1, batch_size=512, seed=seed
        )
        scores.append(accuracy(model, images.test))
    assert sgd[0] == 0.25
    assert lssgd[:2] == [0.5, pytest.approx(sum(scores) / 2)]
    assert lssgd[2] == pytest.approx(abs(scores[0] - scores[1]) / 2**0.5, abs=0.005)


def test_without_a_seed_every_run_has_new_noise(device):
    weights = []
    for _ in range(2):
        torch.manual_seed(0)
        model, split = models.logistic().to(device), data.load().train[:20].to(device)
        train_private(model, split, sigma=1, lr=None, epsilon=1, epochs=1, batch_size=20)
        weights.append(model[1].weight)
    assert not torch.equal(*weights)
    assert private_mnist.make_parser().parse_args([]).seed is None


def test_accuracy_counts_every_image():
    model = models.logistic()
    with torch.no_grad():
        model[1].bias[3] = 1
    assert accuracy(model, data.load().test[:604]) == pytest.approx(100 * 61 / 604)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data nowhere", "train-images-idx3-ubyte is missing"),
        ("--data cut", "train-images-idx3-ubyte is cut off"),
        ("--download", "train-images-idx3-ubyte.gz could not be fetched"),
        ("--epsilon nan", "--epsilon: must be above 0 and finite"),
        ("--delta 1", "--delta: must be above 0 and below 1"),
        ("--epochs 0", "--epochs: must be above 0"),
    ],
)
def test_bad_input_gets_a_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(private_mnist, "download", functools.partial(download.download, mirrors=()))
    (tmp_path / "cut").mkdir()
    for name in download.SHA256:
        (tmp_path / "cut" / name).touch()
    with pytest.raises(SystemExit, match=r"[12]"):
        private_mnist.main(arguments.split())
    assert message in capsys.readouterr().err
