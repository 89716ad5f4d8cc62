"""PrivateTrainer takes a hand-written loop's updates, counts each once, and leaks no others."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from trainer_support import (
    DELTA,
    EXAMPLES,
    Recording,
    assert_same_update,
    by_hand,
    data_for,
    hf,
    model_for,
    pad,
    trainer_for,
    weights,
)

from lsops.optim import LSSGD
from lsops.privacy import PrivacyEngine, epsilon_for, sequence_cross_entropy
from optional import require
from processes import loopback_environment

SAVING = {"save_strategy": "steps", "save_steps": 3, "optim": "adamw_torch"}


def compare(folder, task="causal", build=model_for, bound=1e6, tolerance=1e-3, **options):
    options |= {"noise_multiplier": 0.0, "max_grad_norm": bound}
    trainer = trainer_for(folder, task, build(task), **options)
    recording = Recording(trainer)
    trainer.train()
    batches = list(recording.batches.values())
    assert len(batches) == trainer.privacy_engine.steps == 6
    assert len(set(map(len, batches))) > 1
    assert not trainer.privacy_engine.report(DELTA).doubts
    expected = by_hand(build(task), data_for(task), batches, bound, 6)
    assert_same_update(weights(trainer.model), expected, weights(build(task)), tolerance)


@pytest.mark.parametrize(
    "task", ["causal", "masked", "seq2seq", "tokens", "span", "classes", "regression", "multilabel"]
)
def test_the_updates_of_a_hand_written_loop(task, tmp_path):
    compare(tmp_path, task)


def test_each_example_is_clipped_to_the_trainer_s_own_bound(tmp_path):
    compare(tmp_path, bound=0.5, arguments={"max_grad_norm": 1e-3})


def test_bf16(tmp_path):
    compare(tmp_path, bound=0.5, tolerance=2**-5, arguments={"bf16": True})


def test_bf16_weights_pass_the_checks_of_the_loss(tmp_path):
    model = model_for("multilabel").bfloat16()
    trainer = trainer_for(tmp_path, "multilabel", model, arguments={"max_steps": 1})
    assert trainer.train().global_step == 1


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Position ids")
@pytest.mark.parametrize("method", ["whole", "lora", "prompt"])
def test_checkpointed_activations_and_peft(method, tmp_path):
    peft = require("peft")

    def build(task):
        configs = {
            "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False),
            "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        }
        model = model_for(task)
        return model if method == "whole" else peft.get_peft_model(model, configs[method])

    compare(tmp_path, build=build, bound=0.5, arguments={"activation_checkpointing": True})


def test_a_loss_of_the_user_s(tmp_path):
    def losses(outputs, labels, **kwargs):
        return sequence_cross_entropy(outputs.logits, labels, shift=True, reduction="none")

    compare(tmp_path, compute_loss_func=losses)


def test_an_optimizer_of_the_user_s_smooths(tmp_path):
    model, twin, start = model_for("causal"), model_for("causal"), weights(model_for("causal"))
    optimizers = LSSGD(model.parameters(), 0.1, momentum=0.5, sigma=1.0), None
    trainer = trainer_for(tmp_path, model=model, optimizers=optimizers, noise_multiplier=0.0)
    recording = Recording(trainer)
    trainer.train()
    optimizer = LSSGD(twin.parameters(), 0.1, momentum=0.5, sigma=1.0)
    expected = by_hand(twin, data_for("causal"), recording.batches.values(), 1.0, 6, optimizer)
    assert_same_update(weights(model), expected, start)


def test_workers_change_nothing(tmp_path):
    runs = [trainer_for(tmp_path, arguments={"dataloader_num_workers": n}) for n in (0, 1)]
    for trainer in runs:
        trainer.train()
    assert runs[0].privacy_engine.report(DELTA) == runs[1].privacy_engine.report(DELTA)
    assert torch.equal(weights(runs[0].model), weights(runs[1].model))


class Transformed(list):
    def __getitems__(self, places):
        assert places, "a tokenizer fails on an empty list"
        return [self[place] for place in places]


def test_an_empty_batch_takes_its_step_and_moves_nothing(tmp_path):
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    arguments |= {"max_steps": 12, "lr_scheduler_type": "constant"}
    data = Transformed(data_for("causal"))
    trainer = trainer_for(tmp_path, arguments=arguments, noise_multiplier=0.0, train_dataset=data)
    recording, seen = Recording(trainer), [weights(trainer.model)]

    class Watch(hf.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            seen.append(weights(model))

    trainer.add_callback(Watch())
    trainer.train()
    still = [step for step in range(12) if torch.equal(seen[step], seen[step + 1])]
    assert still
    assert all(recording.batches[step] == [0] for step in still)  # the stand-in
    assert trainer.privacy_engine.steps == 12


def test_the_noise_is_the_multiplier_times_the_bound_over_the_expected_batch(tmp_path):
    trainer = trainer_for(
        tmp_path, arguments={"max_steps": 1}, noise_multiplier=300.0, max_grad_norm=0.2
    )
    trainer.train()
    moved = weights(trainer.model) - weights(model_for("causal"))
    assert moved.std().item() == pytest.approx(0.1 * 300 * 0.2 / 6, rel=0.08)  # 4 errors


def test_epochs_spend_the_target_and_the_logs_hold_nothing_raw(tmp_path):
    arguments = {"max_steps": -1, "num_train_epochs": 2.5, "logging_steps": 5}
    arguments |= {"eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": True}
    trainer = trainer_for(
        tmp_path,
        seed=None,
        arguments=arguments,
        eval_dataset=data_for("causal")[:4],
        target_epsilon=3.0,
    )
    output, engine = trainer.train(), trainer.privacy_engine
    assert (output.global_step, engine.steps, engine.sample_rate) == (10, 10, 6 / EXAMPLES)
    assert 2.98 <= output.metrics["epsilon"] == engine.get_epsilon(DELTA) <= 3
    assert math.isnan(output.training_loss)
    state = json.loads((tmp_path / "checkpoint-10" / "trainer_state.json").read_text())
    names = {name for entry in state["log_history"] for name in entry} | output.metrics.keys()
    assert {"epsilon", "eval_loss", "learning_rate"} <= names
    assert not names & {"loss", "train_loss", "grad_norm"}
    assert (state["total_flos"], state["epoch"]) == (0, 2.5)
    assert not list(tmp_path.glob("*/rng_state*"))
    assert torch.initial_seed() != trainer.args.seed
    assert all(getattr(p, "summed_grad", None) is None for p in trainer.model.parameters())

    trainer.create_model_card()
    trainer.save_model()
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(weights(loaded), weights(trainer.model))
    report = json.loads((tmp_path / "privacy_report.json").read_text())
    assert report == engine.report(DELTA).to_dict()
    trainer.model(**pad(data_for("causal")[:3])).loss.backward()  # an ordinary model again
    assert all(param.grad is not None for param in trainer.model.parameters())


def test_the_loss_is_logged_on_request_and_labels_are_smoothed(tmp_path):
    arguments = {"max_steps": 1, "label_smoothing_factor": 0.5}
    trainer = trainer_for(tmp_path, arguments=arguments, log_loss=True)
    recording, model, data = Recording(trainer), model_for("causal"), data_for("causal")
    found = trainer.train().metrics["train_loss"]
    rows = [pad([data[index]]) for index in recording.batches[0]]
    losses = [trainer.label_smoother(model(**row), row["labels"], True).item() for row in rows]
    assert found == pytest.approx(sum(losses) / len(losses), rel=1e-6)


class Kill(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 5:
            raise KeyboardInterrupt


def test_a_killed_and_resumed_run_is_the_unbroken_one(tmp_path):
    def trainer(name, **options):
        arguments = {**SAVING, "max_steps": 7}
        return trainer_for(tmp_path / name, arguments=arguments, target_epsilon=3.0, **options)

    whole = trainer("whole")
    whole.train()
    with pytest.raises(KeyboardInterrupt):
        trainer("broken", callbacks=[Kill()]).train()
    for _ in range(2):  # the second finds the run finished, within an epoch
        resumed = trainer("broken")
        assert resumed.train(resume_from_checkpoint=True).global_step == 7
        assert resumed.privacy_engine.report(DELTA) == whole.privacy_engine.report(DELTA)
        assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.filterwarnings("error:this engine has spent budget")
def test_the_target_is_never_passed(tmp_path):
    first = trainer_for(tmp_path, arguments=SAVING, target_epsilon=3.0)
    first.train()
    longer = trainer_for(tmp_path, arguments={**SAVING, "max_steps": 9}, target_epsilon=3.0)
    for trainer, resume in (first, False), (longer, True):
        with pytest.raises(ValueError, match=r"after the 6 already counted .* target_epsilon=3"):
            trainer.train(resume)
        assert trainer.privacy_engine.steps == 6


def test_a_resume_with_another_noise_multiplier_counts_both(tmp_path):
    trainer_for(tmp_path, arguments=SAVING).train()
    longer = trainer_for(tmp_path, arguments={**SAVING, "max_steps": 8}, noise_multiplier=2.0)
    longer.train(True)
    assert longer.privacy_engine.report(DELTA).history == ((1.0, 0.25, 6), (2.0, 0.25, 2))


def test_a_resume_that_fails_has_counted_the_steps_in_its_weights(tmp_path):
    trainer_for(tmp_path, arguments={**SAVING, "max_steps": 1}).train()
    trainer = trainer_for(tmp_path, arguments=SAVING, train_dataset=data_for("causal")[:5])
    with pytest.raises(ValueError, match="has 5 examples"):
        trainer.train(True)
    assert trainer.privacy_engine.report(DELTA).history == ((1.0, 0.25, 1),)


def test_whatever_is_saved_or_pushed_has_the_present_report(tmp_path, monkeypatch):
    def saved():
        return json.loads((tmp_path / "privacy_report.json").read_text())

    pushed, trainer = [], trainer_for(tmp_path, arguments={**SAVING, "max_steps": 1})
    monkeypatch.setattr(hf.Trainer, "_push_from_checkpoint", lambda *_: pushed.append(saved()))
    trainer.args.push_to_hub = True
    trainer.train()
    assert [(report["steps"], report["doubts"]) for report in pushed] == [(1, [])]
    trainer.args.push_to_hub = False
    trainer.privacy_engine.accountant.history = [(2.0, 0.25, 1)]
    trainer.save_model()
    assert "removed from the accountant's history" in saved()["doubts"][0]


def test_the_ordinary_trainer_resumes_the_budget_of_a_private_optimizer(tmp_path):
    def train(resume):
        model, engine = model_for("classes"), PrivacyEngine(accountant="rdp")
        _, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.AdamW(model.parameters()),
            data_loader=DataLoader(data_for("classes"), 6, collate_fn=pad),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode="one_pass",
            wrap_model=False,
        )
        args = hf.TrainingArguments(tmp_path, max_steps=7, use_cpu=True, **SAVING)
        trainer = hf.Trainer(model, args, optimizers=(optimizer, None))
        trainer.accelerator.free_memory = lambda: None
        trainer.get_train_dataloader = lambda: loader
        trainer.train(resume)
        return engine.report(DELTA)

    expected = epsilon_for(
        noise_multiplier=1.0, delta=DELTA, sample_rate=0.25, steps=7, accountant="rdp"
    )
    for report in train(None), train(str(tmp_path / "checkpoint-3")):
        assert (report.steps, report.doubts) == (7, ())
        assert report.epsilon == pytest.approx(expected)


@pytest.mark.slow
def test_two_processes_count_each_step_once(tmp_path):
    worker = Path(__file__).with_name("trainer_worker.py")
    done = subprocess.run(
        [sys.executable, worker, tmp_path],
        env=loopback_environment(),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    batches = [[i for rank in ranks for i in rank["whole"]["batches"][step]] for step in range(6)]
    assert all(len(set(batch)) == len(batch) for batch in batches)
    expected = by_hand(model_for("causal"), data_for("causal"), batches, 0.5, 12)
    for run in (rank[name] for rank in ranks for name in ("whole", "resumed")):
        assert (run["history"], run["doubts"], run["processes"]) == ([[0.0, 0.5, 6]], [], 2)
        assert_same_update(run["weights"], expected, weights(model_for("causal")))
