"""Fine-tune a chat model with LoRA, with privacy for each author of a JSON Lines file.

    python examples/chat.py chats.jsonl [--epsilon 8] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

A line is {"author": "...", "messages": [{"role": "user", "content": "..."}, ...]}. It needs
``lsops[trl]``.
"""

import argparse
from collections.abc import Sequence

import peft
import torch
import trl

from lsops.integrations.trl import PrivateSFTTrainer, load_conversations


def train(args: argparse.Namespace) -> None:
    data = load_conversations(args.data, args.author)
    at_once = max(size for size in range(1, 9) if args.batch_size % size == 0)
    has_gpu = torch.cuda.is_available()
    config = trl.SFTConfig(
        args.output,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=args.batch_size // at_once,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        assistant_only_loss="messages" in data.column_names and not args.all_turns,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        activation_checkpointing=has_gpu,
    )
    trainer = PrivateSFTTrainer(
        args.model,
        config,
        train_dataset=data,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16),
        target_epsilon=args.epsilon,
        target_delta=args.delta,
        privacy_unit=args.author,
        max_records=args.max_records,
    )
    trainer.train()
    trainer.save_model()
    print(trainer.privacy_report())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a JSON Lines file with one conversation on each line")
    parser.add_argument("--author", default="author", help="the column that says whose a line is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="out/chat", help="for the adapter and its report")
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--delta", type=float, default=1e-5, help="well below 1 / authors")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--batch-size", type=int, default=48, help="authors in a step")
    parser.add_argument("--max-records", type=int, default=2, help="of one author in a step")
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--all-turns", action="store_true", help="learn the users' turns too")
    args = parser.parse_args(argv)
    if args.batch_size < 1 or not args.epochs > 0:
        parser.error("--batch-size and --epochs must be positive")
    try:
        train(args)
    except (OSError, ValueError) as error:
        flag = "per_device_train_batch_size x gradient_accumulation_steps x processes"
        raise SystemExit(str(error).replace(flag, "--batch-size")) from None


if __name__ == "__main__":
    main()
