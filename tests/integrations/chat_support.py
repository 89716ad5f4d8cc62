"""A tiny chat model and its tokenizer, and conversations to train them on."""

import random

import torch
from trainer_support import DELTA, hf

from lsops import NoiseStream
from lsops.privacy import PrivacyEngine
from optional import require

datasets, tokenizers, trl = map(require, ("datasets", "tokenizers", "trl"))
private = require("lsops.integrations.trl")
datasets.disable_progress_bars()

WORDS = ["<pad>", "<end>", "<unk>", "user", "assistant", *"abcdefghijklmno"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }} <end> {% endgeneration %}{% else %}{{ m.content }} <end> {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


def chat_model(seed=0, kind="Llama", **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(WORDS)}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "initializer_range": 0.2}
    config = getattr(hf, f"{kind}Config")(**sizes | ids | options)
    return getattr(hf, f"{kind}ForCausalLM")(config)


def records(form, count=6, is_even=True):
    """In one of TRL's forms. Each author has two."""
    generator, rows = random.Random(0), []

    def turn(role, length):
        words = generator.choices(WORDS[5:], k=length if is_even else generator.randint(1, 6))
        return [{"role": role, "content": " ".join(words)}]

    for row in range(count):
        prompt, one, other = turn("user", 2), turn("assistant", 3), turn("assistant", 4)
        forms = {
            "messages": {"messages": prompt + one},
            "completion": {"prompt": prompt, "completion": one},
            "text": {"text": one[0]["content"]},
            "pairs": {"prompt": prompt, "chosen": one, "rejected": other},
        }
        rows.append(forms[form] | {"author": f"author {row // 2}"})
    return rows


def chat_trainer(folder, rows, model=None, is_private=True, arguments=(), **options):
    """By default each step takes six records, with no noise and no clipping."""
    name = "DPO" if "chosen" in rows[0] else "SFT"
    settings = {"per_device_train_batch_size": 6, "max_steps": 2, "learning_rate": 0.1}
    settings |= {"optim": "sgd", "max_grad_norm": 0, "save_strategy": "no", "logging_steps": 1}
    settings |= {"use_cpu": True, "disable_tqdm": True, "bf16": False}
    args = getattr(trl, f"{name}Config")(str(folder), **settings | dict(arguments))
    if is_private:
        kind, engine = (
            getattr(private, f"Private{name}Trainer"),
            PrivacyEngine(accountant="rdp", noise=NoiseStream(0)),
        )
        noise = {} if "target_epsilon" in options else {"noise_multiplier": 0.0}
        options = (
            {"target_delta": DELTA, "max_grad_norm": 1e6, "privacy_engine": engine}
            | noise
            | options
        )
    else:
        kind = type("Quiet", (getattr(trl, f"{name}Trainer"),), {"_send_telemetry": lambda _: None})
    if name == "DPO" and "peft_config" not in options:
        options.setdefault("ref_model", chat_model(1))
    trainer = kind(
        chat_model() if model is None else model,
        args=args,
        train_dataset=datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows,
        processing_class=tokenizer(),
        **options,
    )
    trainer.accelerator.free_memory = lambda: None  # its garbage collection outlasts the training
    return trainer
