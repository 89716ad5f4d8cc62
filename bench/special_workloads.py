"""Models whose rows or weights one pass must follow in a way of their own."""

from typing import Any

import torch
from torch import nn

from bench.workloads import Workload, classify, next_token

NAMES = ("experts", "qlora", "deberta", "table")
TIME_TARGETS = {"experts": 1.3, "qlora": 1.1, "deberta": 1.5, "table": 2.0}
_BATCHES = {"deberta": 32, "table": 256}


def build(name: str, batch: int | None = None, tokens: int = 128, tiny: bool = False) -> Workload:
    """Two layers without dropout, or for "table", a million rows of 32 and bags of 32."""
    batch = batch or (5 if tiny else _BATCHES.get(name, 16))
    labels = torch.randint(2, (batch,))
    if name == "table":
        rows = 1000 if tiny else 1_000_000
        model: Any = nn.Sequential(nn.EmbeddingBag(rows, 32), nn.Linear(32, 2))
        return Workload(model, torch.randint(rows, (batch, 32)), labels, classify)

    import transformers as hf  # slow to import

    width, tokens, words = (192, 7, 30) if tiny else (768, tokens, 8000)
    ids = torch.randint(words, (batch, tokens))
    sizes: dict[str, Any] = {
        "vocab_size": words,
        "hidden_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
        "intermediate_size": (2 if name == "experts" else 4) * width,
    }
    if name == "deberta":
        config = hf.DebertaV2Config(**sizes, **_DEBERTA_V3, pooler_hidden_size=width)
        return Workload(hf.DebertaV2ForSequenceClassification(config), ids, labels, classify)
    sizes |= {"num_key_value_heads": 12, "use_cache": False}
    if name == "experts":
        model = hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=8, **sizes))
    else:
        model = qlora(hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)))
    return Workload(model, ids, ids.roll(-1, 1), next_token)


_DEBERTA_V3: dict[str, Any] = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def qlora(model: Any) -> nn.Module:
    """Store a language model's linear layers in 4 bits, and give each an adapter of rank 8."""
    import bitsandbytes
    import peft

    for parent in list(model.base_model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                sizes = layer.in_features, layer.out_features, layer.bias is not None
                small = bitsandbytes.nn.Linear4bit(*sizes, torch.float32, quant_type="nf4")
                small.load_state_dict(layer.state_dict())
                setattr(parent, name, small.to("cpu"))
    model.is_loaded_in_4bit = True
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, lora)
