"""Fine-tune a Hugging Face language model privately. The unit of privacy is one line of text.

    python examples/hugging_face.py                       # a tiny GPT-2, on made-up lines
    python examples/hugging_face.py --model distilbert/distilgpt2 --text lines.txt --lr 3e-4

It needs the ``transformers`` package.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lsops

DELTA = 1e-5
LENGTH = 24  # tokens kept of each line
PADDING = -100


def load(name: str | None, lines: Sequence[str]) -> tuple[nn.Module, Tensor]:
    """The model, and each line's tokens with padding after them."""
    if name is None:
        sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        rows = [list(line.encode()) for line in lines]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        rows = transformers.AutoTokenizer.from_pretrained(name)(list(lines))["input_ids"]
    return model, torch.tensor([(row + [PADDING] * LENGTH)[:LENGTH] for row in rows])


def losses(model: nn.Module, tokens: Tensor) -> Tensor:
    """Each line's mean loss over its own tokens.

    The model's built-in loss divides by the token count of the whole batch. That lets one line
    change every other's gradient, which clipping does not bound.
    """
    # Left to the model, positions are one row for the whole batch, with one summed gradient.
    positions = torch.arange(LENGTH).expand_as(tokens)
    logits = model(input_ids=tokens.clamp(min=0), position_ids=positions, use_cache=False).logits
    targets = tokens[:, 1:]
    per_token = functional.cross_entropy(
        logits[:, :-1].transpose(1, 2), targets, ignore_index=PADDING, reduction="none"
    )
    return per_token.sum(1) / (targets != PADDING).sum(1).clamp(min=1)


def public_loss(model: nn.Module, tokens: Tensor) -> float:
    with torch.no_grad():
        loss = losses(model.eval(), tokens).mean().item()
    model.train()
    return loss


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a pretrained causal language model's name or directory")
    parser.add_argument("--text", type=Path, help="a file with one private example on each line")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-2)
    args = parser.parse_args(argv)

    lines = [f"order {i} has shipped" for i in range(1000)]
    if args.text is not None:
        lines = args.text.read_text(encoding="utf-8").splitlines()
    # Progress is measured on a line of our own: a loss on private lines is not private.
    model, tokens = load(args.model, [*lines, "order 1234 has shipped"])
    tokens, public = tokens[:-1], tokens[-1:]
    before = public_loss(model, public)

    if args.model is not None:  # a full-sized embedding's per-example gradients are huge
        model.get_input_embeddings().requires_grad_(False)
    params = [param for param in model.parameters() if param.requires_grad]
    engine = lsops.privacy.PrivacyEngine()
    hooks, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.AdamW(params, lr=args.lr),
        data_loader=DataLoader(TensorDataset(tokens), batch_size=args.batch_size),
        target_epsilon=args.epsilon,
        target_delta=DELTA,
        epochs=args.epochs,
        max_grad_norm=1.0,
        wrap_model=False,  # keep the model's own class, with generate() and save_pretrained()
    )
    manager = BatchMemoryManager(data_loader=loader, optimizer=optimizer, max_physical_batch_size=8)
    with manager as parts:
        for _ in range(args.epochs):
            for (part,) in parts:
                optimizer.zero_grad()
                if len(part):
                    losses(model, part).mean().backward()
                else:  # the model cannot run on no lines, but the step must still add its noise
                    for param in params:
                        param.grad_sample = param.new_empty((0, *param.shape))
                optimizer.step()
    optimizer.zero_grad()
    hooks.cleanup()
    after = public_loss(model, public)
    print(f"loss {before:.2f} -> {after:.2f}, epsilon {engine.get_epsilon(DELTA):.3f}")


if __name__ == "__main__":
    main()
