"""Fine-tune a Hugging Face language model privately. The unit of privacy is one line of text.

    python examples/hugging_face.py                       # a tiny GPT-2, on made-up lines
    python examples/hugging_face.py --model distilbert/distilgpt2 --text lines.txt --lr 3e-4

It needs ``lsops[transformers]``.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from lsops.integrations.transformers import PrivateTrainer

DELTA = 1e-5


def read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL characters, as UTF-16 does; save it as UTF-8")
    # splitlines() also cuts at form feeds and the like, and would make two examples of one.
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        raise SystemExit(f"{path} has no text; put one example on each line")
    return lines


def load(name: str | None) -> tuple[Any, Any]:
    """A model and its tokenizer. Without a name, an untrained model that reads bytes."""
    if name is None:
        sizes = {"vocab_size": 384, "n_embd": 32, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
        return transformers.GPT2LMHeadModel(config), transformers.ByT5Tokenizer()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a pretrained causal language model's name or directory")
    parser.add_argument("--text", type=Path, help="a file with one private example on each line")
    parser.add_argument("--public-text", type=Path, help="public lines, to measure the loss on")
    parser.add_argument("--output", default="out/fine-tuned", help="for the model and its report")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--delta", type=float, default=DELTA, help="well below 1 / lines")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--length", type=int, default=64, help="tokens kept of each line")
    args = parser.parse_args(argv)
    if min(args.epochs, args.batch_size, args.length) < 1:
        parser.error("--epochs, --batch-size and --length must be at least 1")

    lines = read_lines(args.text) if args.text else [f"order {i} has shipped" for i in range(1000)]
    public = read_lines(args.public_text) if args.public_text else ["order 1234 has shipped"]
    if public == lines:
        parser.error(f"{args.public_text} holds the private lines, and a loss on them has no noise")
    try:
        model, tokenizer = load(args.model)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load a model from {args.model}: {error}") from None
    length = min(args.length, getattr(model.config, "max_position_embeddings", args.length))

    def encode(texts: list[str]) -> list[Any]:
        return [tokenizer(text, truncation=True, max_length=length) for text in texts]

    batch = min(args.batch_size, len(lines))
    at_once = max(size for size in range(1, 17) if batch % size == 0)
    trainer = PrivateTrainer(
        model=model,
        args=transformers.TrainingArguments(
            args.output,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=batch // at_once,
            num_train_epochs=args.epochs,
            learning_rate=args.lr,
            lr_scheduler_type="constant",
        ),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=encode(lines),
        eval_dataset=encode(public),
        target_epsilon=args.epsilon,
        target_delta=args.delta,
        max_grad_norm=1.0,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    print(trainer.privacy_report())
    print(f"loss {before:.2f} -> {after:.2f}")


if __name__ == "__main__":
    main()
