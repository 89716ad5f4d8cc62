"""What would break the guarantee is refused by name, before any step."""

import itertools
import shutil

import pytest
import torch
from trainer_support import (
    PrivateTrainer,
    data_for,
    hf,
    model_for,
    pad,
    trainer_for,
    weights,
)

from optional import require

_records = require("lsops.integrations.transformers._records")

SETTINGS = {
    "fp16": True,
    "deepspeed": "zero.json",
    "parallelism_config": "any",
    "auto_find_batch_size": True,
    "torch_compile": True,
    "train_sampling_strategy": "group_by_length",
    "dataloader_in_order": False,
    "include_num_input_tokens_seen": "all",
    "skip_memory_metrics": False,
    "debug": ["underflow_overflow"],
    "optim": "galore_adamw_layerwise",
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name, tmp_path):
    trainer = trainer_for(tmp_path)
    setattr(trainer.args, name, SETTINGS[name])
    with pytest.raises(ValueError, match=f"refuses {name}="):
        trainer.train()
    with pytest.raises(ValueError, match=f"refuses {name}="):
        PrivateTrainer(
            trainer.model, trainer.args, target_epsilon=1, target_delta=1e-5, max_grad_norm=1
        )


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(data_for("causal"))


class OwnStep(PrivateTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return model(**inputs).loss


class WithOwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return model(**inputs).loss


class Mixed(PrivateTrainer, WithOwnLoss):
    pass


def masker(**options):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(25))]
    tokenizer = hf.BertTokenizer(vocab={word: place for place, word in enumerate(words)})
    return hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, **options)


def by(author):
    return {"privacy_unit": "author", "train_dataset": [*DATA[:9], DATA[9] | {"author": author}]}


DATA = data_for("causal")
STREAM = torch.cat([torch.cat([row["input_ids"], torch.tensor([2])]) for row in DATA])
RESTARTING = {"position_ids": torch.tensor([0, 1, 2, 0, 1, 2, 3])}
NUMBERED = {"attention_mask": torch.tensor([1, 1, 1, 2, 2, 2, 0])}
CASES = {
    "exactly one of": lambda: {"target_epsilon": 1.0, "noise_multiplier": 1.0},
    "target_epsilon": lambda: {"target_epsilon": float("nan")},
    "target_delta": lambda: {"target_delta": 1.0},
    "max_grad_norm": lambda: {"max_grad_norm": 0},
    "needs a max_grad_norm": lambda: {"max_grad_norm": None, "clipping": "adaptive"},
    "lsops's PrivacyEngine": lambda: {"privacy_engine": "rdp"},
    "without streaming": lambda: {"train_dataset": Stream()},
    "is 6, but train_dataset has 5 examples": lambda: {"train_dataset": DATA[:5]},
    "has 5 values of 'author'": lambda: by(0) | {"train_dataset": DATA[:5] * 2},
    "eval_dataset is train_dataset": lambda: {"train_dataset": DATA, "eval_dataset": {"a": DATA}},
    "OwnStep overrides training_step": lambda: {"kind": OwnStep},
    "WithOwnLoss overrides compute_loss": lambda: {"kind": Mixed},
    "splits .'train'": lambda: {"train_dataset": {"train": DATA}},
    "tokenize the examples": lambda: {
        "train_dataset": [{"text": "raw"}] * 9,
        "data_collator": lambda rows: {},
    },
    "give privacy_unit too": lambda: {"max_records": 2},
    "must name a column": lambda: {"privacy_unit": [1, 2]},
    "'user' is no column.*'author'": lambda: {"privacy_unit": "user"},
    r"train_dataset\[9\] has no 'author'": lambda: by(" "),
    "has no 'author'": lambda: by(float("nan")),
    "has a list in 'author'": lambda: by([1, 2]),
    "packed, as position_ids": lambda: {"train_dataset": [DATA[4] | RESTARTING] * 9},
    "packed, as an attention_mask": lambda: {"train_dataset": [DATA[4] | NUMBERED] * 9},
    "packed, as rows of one length": lambda: {
        "train_dataset": [{"input_ids": ids, "labels": ids} for ids in STREAM.split(11)]
    },
}


@pytest.mark.parametrize("message", CASES)
def test_arguments(message, tmp_path, monkeypatch):
    monkeypatch.setattr("lsops.privacy._release.update", lambda *_: pytest.fail("a step"))
    with pytest.raises((TypeError, ValueError), match=message):
        trainer_for(tmp_path, **CASES[message]()).train()


def texts(count, most=40):
    return [
        [*torch.randint(3, 30, (int(n),)).tolist(), 2] for n in torch.randint(2, most, (count,))
    ]


@pytest.mark.parametrize("padding", [None, 0, 2])
def test_rows_that_are_filled_with_whole_texts_draw_a_warning(padding):
    rows = [[]]
    for text in texts(900):
        rows += [[]] * (len(rows[-1]) + len(text) > 400)
        rows[-1] = rows[-1] + text
    rows = [row if padding is None else row + [padding] * (400 - len(row)) for row in rows]
    with pytest.warns(UserWarning, match="looks packed"):
        _records.check_unpacked([{"input_ids": row} for row in rows], [2])


@pytest.mark.parametrize(
    "change",
    [
        lambda chat: chat,
        lambda chat: [*range(3, 30)] * 50 + chat,
        lambda chat: chat[:50],
        lambda chat: (chat + [2] * 150)[:150],
    ],
    ids=["whole", "a long prompt", "cut off", "padded with ends"],
)
@pytest.mark.filterwarnings("error")
def test_chats_with_an_end_in_each_turn_do_not_look_packed(change):
    chats = [[1, *itertools.chain(*texts(2 + 2 * (row % 4)))] for row in range(64)]
    _records.check_unpacked([{"input_ids": change(chat)} for chat in chats], [2])


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("side", ["right", "left", "right, without a mask"])
@pytest.mark.filterwarnings("error")
def test_texts_that_are_cut_or_padded_to_one_length_do_not_look_packed(side, padding):
    def row(number):
        text = [*torch.randint(3, 5000, (20 if number % 3 == 0 else 99,)).tolist(), 2][:64]
        more, ones = 64 - len(text), [1] * len(text)
        if side == "left":
            return {"input_ids": [padding] * more + text, "attention_mask": [0] * more + ones}
        mask = {"attention_mask": ones + [0] * more} if side == "right" else {}
        return {"input_ids": text + [padding] * more, **mask}

    _records.check_unpacked(list(map(row, range(32))), [2])


def test_a_collator_s_seed_does_not_fix_its_masks(tmp_path):
    def trained():
        data = [{"input_ids": row["input_ids"].tolist()} for row in DATA]
        options = {"train_dataset": data, "data_collator": masker(seed=1), "noise_multiplier": 0.0}
        arguments = {"max_steps": 1, "per_device_train_batch_size": 12}  # all the records
        trainer = trainer_for(tmp_path, "masked", seed=None, arguments=arguments, **options)
        trainer.train()
        return weights(trainer.model)

    assert not torch.allclose(trained(), trained(), atol=1e-4)


def test_metrics_on_the_private_data(tmp_path):
    trainer = trainer_for(tmp_path)
    with pytest.raises(ValueError, match="eval_dataset is train_dataset"):
        trainer.evaluate({"train": trainer.train_dataset})


def as_table(records):
    rows = [{name: torch.as_tensor(each).tolist() for name, each in r.items()} for r in records]
    return require("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize(
    ("whole", "part"),
    [
        (list, lambda whole, rows: [whole[row] for row in rows]),
        (torch.utils.data.StackDataset, torch.utils.data.Subset),
        (as_table, lambda whole, rows: whole.select(rows)),
    ],
    ids=["list", "subset", "table"],
)
def test_metrics_on_a_part_of_the_private_data(whole, part, tmp_path):
    data = whole(DATA)
    training = part(data, range(4, 24))
    with pytest.raises(ValueError, match="or a part of it"):
        trainer_for(tmp_path, train_dataset=training, eval_dataset=part(data, [9, 5, 20]))
    trainer = trainer_for(tmp_path, train_dataset=training, eval_dataset=part(data, range(4)))
    with pytest.raises(ValueError, match="or a part of it"):
        trainer.evaluate(part(training, range(3)))


def test_records_that_repeat_are_not_taken_for_the_private_ones(tmp_path):
    data = {"train_dataset": as_table(DATA[:3] * 8), "eval_dataset": as_table(DATA[:3])}
    assert len(trainer_for(tmp_path, **data).get_eval_dataloader().dataset) == 3


def test_a_part_is_found_among_records_of_which_some_repeat(tmp_path):
    data = as_table(DATA + DATA[:1] * 8)
    with pytest.raises(ValueError, match="or a part of it"):
        trainer_for(tmp_path, train_dataset=data, eval_dataset=data.select(range(8)))


def test_one_of_the_data_sets_that_were_joined_for_training(tmp_path):
    parts = [torch.utils.data.StackDataset(half) for half in (DATA[:12], DATA[12:])]
    with pytest.raises(ValueError, match="or a part of it"):
        trainer_for(tmp_path, train_dataset=parts[0] + parts[1], eval_dataset=parts[1])


def test_the_training_set_is_read_once_for_all_eval_sets(tmp_path, monkeypatch):
    seen, identities = [], _records._identities
    monkeypatch.setattr(_records, "_identities", lambda x: seen.append(len(x)) or identities(x))
    trainer_for(tmp_path, eval_dataset={"a": DATA[:2], "b": DATA[:3]}).evaluate()
    assert seen == [24, 2, 3]


def test_a_delta_that_protects_nobody_draws_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="delta=0.1 .* well below 0.083"):
        trainer_for(
            tmp_path, target_delta=0.1, privacy_unit="author", arguments={"max_steps": 1}
        ).train()


def test_a_search(tmp_path):
    with pytest.raises(ValueError, match="hyperparameter_search"):
        trainer_for(tmp_path).train(trial={"learning_rate": 1.0})


def test_processes_that_have_not_joined(tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="have not joined"):
        trainer.train()


def test_nothing_is_reported_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBEFLOW_TRAINER_SERVER_URL", "")  # set, but to no address
    trainer = trainer_for(tmp_path)
    assert trainer.args.report_to == ["kubeflow"]
    callbacks = {type(each) for each in trainer.callback_handler.callbacks}
    assert callbacks == {hf.DefaultFlowCallback, hf.PrinterCallback}


def test_a_checkpoint_without_its_budget(tmp_path):
    saving = {"save_strategy": "steps", "max_steps": 1}
    trainer_for(tmp_path / "bare", arguments={**saving, "save_only_model": True}).train()
    args = hf.TrainingArguments(tmp_path / "plain", use_cpu=True, optim="sgd", **saving)
    plain = hf.Trainer(model_for("causal"), args, pad, DATA)
    plain.accelerator.free_memory = lambda: None
    plain.train()
    shutil.copytree(tmp_path / "bare", tmp_path / "killed")
    (tmp_path / "killed/checkpoint-1/trainer_state.json").write_text('{"global_st')
    shutil.copytree(tmp_path / "bare", tmp_path / "damaged")
    (tmp_path / "damaged/checkpoint-1/privacy_state.json").write_text('{"acc')
    causes = dict.fromkeys(("bare", "plain"), "is at step 1, but has counted 0")
    causes |= {"killed": "has no whole trainer_state", "damaged": "privacy_state.json is damaged"}
    for name, cause in causes.items():
        trainer = trainer_for(tmp_path / name)
        with pytest.raises(ValueError, match=cause):
            trainer.train(resume_from_checkpoint=True)
        assert torch.equal(weights(trainer.model), weights(model_for("causal")))
