"""The models on which a whole iteration is timed, each with a batch and a per-example loss."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

NAMES = ("logistic", "mlp", "lenet", "resnet", "bert", "vit", "gpt2", "llama", "lora")
WHOLE = ("bert-base", "gpt2-small", "llama-1b")  # of their published sizes, for a GPU
_BATCHES = {"logistic": 512, "mlp": 256, "lenet": 256, "resnet": 32, "vit": 32}


class Workload(NamedTuple):
    model: nn.Module
    x: Tensor
    y: Tensor
    losses: Callable[[Any, Tensor], Tensor]  # of the model's output and y


def classify(output: Any, y: Tensor) -> Tensor:
    return functional.cross_entropy(getattr(output, "logits", output), y, reduction="none")


def next_token(output: Any, y: Tensor) -> Tensor:
    losses = functional.cross_entropy(output.logits.flatten(0, 1), y.flatten(), reduction="none")
    return losses.view_as(y).mean(1)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, inplace: bool) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *_normed(inputs, outputs, 3, stride), nn.ReLU(inplace), *_normed(outputs, outputs, 3, 1)
        )
        self.skip = nn.Sequential(*_normed(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.skip(x))


def _normed(inputs: int, outputs: int, kernel: int, stride: int) -> tuple[nn.Module, nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return convolution, nn.GroupNorm(8, outputs)


def _resnet(width: int, inplace: bool) -> nn.Module:
    """ResNet-18 for 32 x 32 images, with group normalization."""
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    blocks = (Block(a, b, inplace) for a, b in pairwise(widths))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 10)
    return nn.Sequential(*_normed(3, width, 3, 1), nn.ReLU(inplace), *blocks, *head)


def _perceptron(*sizes: int) -> list[nn.Module]:
    return [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())][:-1]


def _lenet() -> nn.Module:
    first = nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), *_perceptron(400, 120, 84, 10))


def build(
    name: str, batch: int | None = None, tokens: int = 128, tiny: bool = False, inplace: bool = True
) -> Workload:
    """``tiny`` is for tests, and ``inplace=False`` for Opacus, which needs that of its ReLUs."""
    batch = batch or (5 if tiny else _BATCHES.get(name, 16))
    plain: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
        "logistic": (lambda: nn.Linear(784, 10), (784,)),
        "mlp": (lambda: nn.Sequential(*_perceptron(784, 1024, 256, 10)), (784,)),
        "lenet": (_lenet, (1, 28, 28)),
        "resnet": (lambda: _resnet(16 if tiny else 64, inplace), (3, 32, 32)),
    }
    if name in WHOLE:
        return _whole(name, batch, 4 if tiny else tokens, tiny)
    if name not in plain:
        return _transformer(name, batch, *((48, 7, 30) if tiny else (768, tokens, 8000)))
    make, shape = plain[name]
    return Workload(make(), torch.randn(batch, *shape), torch.randint(10, (batch,)), classify)


def _whole(name: str, batch: int, tokens: int, tiny: bool) -> Workload:
    """With dropout. Llama has TinyLlama's sizes. Tiny ones are narrow, but have twelve layers."""
    import transformers as hf

    sizes: dict[str, Any] = {"use_cache": False}
    if name == "llama-1b":
        sizes |= {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
        sizes |= {"num_hidden_layers": 22, "num_attention_heads": 32}
    if tiny:
        sizes |= {"hidden_size": 16, "intermediate_size": 64, "vocab_size": 32}
        sizes |= {"num_hidden_layers": 12, "num_attention_heads": 4, "eos_token_id": 0}
    kind = {
        "bert-base": hf.BertForSequenceClassification,
        "gpt2-small": hf.GPT2LMHeadModel,
        "llama-1b": hf.LlamaForCausalLM,
    }[name]
    model = kind(kind.config_class(bos_token_id=0, **sizes))
    ids = torch.randint(model.config.vocab_size, (batch, tokens), device="cpu")
    if name == "bert-base":
        return Workload(model, ids, ids[:, 0] % 2, classify)
    return Workload(model, ids, ids.roll(-1, 1), next_token)


def _transformer(name: str, batch: int, width: int, tokens: int, words: int) -> Workload:
    """Two layers, without dropout."""
    import transformers as hf  # slow to import

    ids, labels = torch.randint(words, (batch, tokens)), torch.randint(2, (batch,))
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
    }
    sizes["intermediate_size"] = 4 * width
    quiet: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if name == "vit":
        side = 128 if width == 768 else 32
        model = hf.ViTForImageClassification(hf.ViTConfig(image_size=side, **sizes, **quiet))
        return Workload(model, torch.randn(batch, 3, side, side), labels, classify)
    text: dict[str, Any] = {"vocab_size": words, "max_position_embeddings": max(tokens, 512)}
    if name in ("bert", "lora"):
        model = hf.BertForSequenceClassification(hf.BertConfig(**text, **sizes, **quiet))
        if name == "lora":
            import peft

            lora = peft.LoraConfig(task_type="SEQ_CLS", r=8, init_lora_weights=False)
            model = peft.get_peft_model(model, lora)
        return Workload(model, ids, labels, classify)
    if name == "llama":
        config = hf.LlamaConfig(tie_word_embeddings=True, use_cache=False, **text, **sizes)
        return Workload(hf.LlamaForCausalLM(config), ids, ids.roll(-1, 1), next_token)
    special: dict[str, Any] = {"vocab_size": words, "bos_token_id": 0, "eos_token_id": 0}
    gpt2 = hf.GPT2Config(n_positions=max(tokens, 1024), n_embd=width, n_layer=2, **special)
    gpt2.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False})
    return Workload(hf.GPT2LMHeadModel(gpt2), ids, ids.roll(-1, 1), next_token)
