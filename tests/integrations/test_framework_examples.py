"""The examples learn, within their budgets. They are unseeded, so the bars are far below them."""

import gzip
import json
import re

import pytest

from optional import require

require("transformers")
example = require("examples.hugging_face")
LINES = ["café au lait", "one\x0cline\u2028still", "the end"]


@pytest.mark.parametrize("name", ["accelerate", "lightning"])
def test_a_resume_spends_the_rest_of_the_budget(name, capsys):
    require(name)
    require("accelerate.state").AcceleratorState._reset_state(True)  # an earlier Trainer's
    require(f"examples.with_{name}").main()
    found = re.findall(r"(\d+) steps, accuracy (\S+)%, epsilon (\S+)\n", capsys.readouterr().out)
    half, whole = ([float(number) for number in line] for line in found)
    assert (half[0], whole[0]) == (20, 40)
    assert whole[1] > 85
    assert 1 < half[2] < 1.6 < 1.99 <= whole[2] <= 2


def test_hugging_face_learns_and_its_model_can_be_tuned_again(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.main([])
    found = re.search(r"epsilon (\S+) at delta(?s:.*)loss (.+) -> (.+)", capsys.readouterr().out)
    epsilon, before, after = map(float, found.groups())
    assert after < before - 1
    assert 2.98 <= epsilon <= 3

    (tmp_path / "lines.txt").write_text(f"a\n\nsome text\n{'long ' * 300}\n")
    flags = (
        "--model out/fine-tuned --text lines.txt --epsilon 1 --epochs 2 --batch-size 9 --lr 1e-9"
    )
    with pytest.warns(UserWarning, match="out/fine-tuned has been trained privately"):
        example.main([*flags.split(), "--output", "again", "--delta", "1e-3", "--length", "2000"])
    assert f"loss {after:.2f} -> {after:.2f}" in capsys.readouterr().out
    report = json.loads((tmp_path / "again/privacy_report.json").read_text())
    assert (report["steps"], report["expected_batch_size"], report["doubts"]) == (2, 3, [])
    assert 0.99 <= report["epsilon"] <= 1
    assert report["delta"] == 1e-3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model .", r"cannot load a model from \."),
        ("--text a.txt --public-text a.txt", "a.txt holds the private lines"),
        ("--batch-size 0", "must be at least 1"),
    ],
)
def test_unusable_flags_are_named(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("private")
    with pytest.raises(SystemExit) as stop:
        example.main(flags.split())
    assert re.search(cause, f"{stop.value} {capsys.readouterr().err}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", " \t\n\n"])
def test_text_as_editors_save_it(encoding, between, tmp_path):
    (tmp_path / "a.txt").write_bytes(between.join(LINES).encode(encoding))
    assert example.read_lines(tmp_path / "a.txt") == LINES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \n\n", "has no text"),
        ("café au lait".encode("cp1252"), "not UTF-8"),
        ("tea".encode("utf-16"), "not UTF-8"),
        ("tea".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_unusable_text_is_named(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"a\.txt.*{cause}"):
        example.main(["--text", str(tmp_path / "a.txt")])


@pytest.fixture
def chat_folder(tmp_path, monkeypatch):
    """The working directory, with a tiny chat model in "base"."""
    chat = require("chat_support")
    monkeypatch.chdir(tmp_path)
    for part in chat.chat_model(), chat.tokenizer():
        part.save_pretrained("base")
    return tmp_path


def test_chat_goes_from_json_lines_to_an_adapter_and_its_report(chat_folder, capsys):
    chat, rows = require("examples.chat"), require("chat_support").records("messages", 12)
    (chat_folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["a.jsonl", "--model", "base", "--epochs", "1"]
    with pytest.raises(SystemExit, match="line 1, has no column 'user'"):
        chat.main([*flags, "--author", "user"])
    with pytest.raises(SystemExit, match=r"--batch-size is 48, but .* 6 values of 'author'"):
        chat.main(flags)
    chat.main([*flags, "--batch-size", "3"])
    report = json.loads((chat_folder / "out/chat/privacy_report.json").read_text())
    assert 7.96 <= report["epsilon"] <= 8
    assert (report["steps"], list(report["weights_sha256"])) == (2, ["adapter_model.safetensors"])
    assert "one owner in 'author' is added or removed" in capsys.readouterr().out


@pytest.mark.slow
def test_the_benchmark_on_a_tiny_model(chat_folder, capsys, monkeypatch):
    bench = require("bench.fine_tuning")
    entries = (f"a ({n}) stable;\n\n  * b c d\n\n -- Author {n} <> day\n\n" for n in range(20))
    (chat_folder / "base/changelog.Debian.gz").write_bytes(gzip.compress("".join(entries).encode()))
    monkeypatch.setattr(bench, "run_apart", bench.run)  # a new process takes ten seconds to start
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **usage: None)
    bench.main(["--model", "base", "--changelogs", ".", "--steps", "3", "--accumulation", "1"])
    ordinary, private = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:])
    assert (ordinary[0], ordinary[5]) == ("| inf", "1.00x")
    assert 7.96 <= float(private[0][2:]) <= 8
    assert float(ordinary[2]) < float(ordinary[1]) == float(private[1])
