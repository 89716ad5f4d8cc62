"""Tiny random models of Hugging Face's, each with a padded batch, by name."""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import nn

from optional import require

hf = require("transformers")
N, T, V, D = 4, 8, 61, 32  # examples, tokens, words, width


class Case(NamedTuple):
    model: nn.Module
    inputs: dict  # keyword arguments, each with N rows
    read: Any = None  # gives the output's tensor with a row for each example; by default, logits
    mask: Any = None  # the positions of that tensor that count


ZOO = {}  # name -> builder of a Case

# Configs

SMALL = {}
for names, value in {
    "hidden_size d_model n_embd dim emb_dim embedding_size hidden_dim pooler_hidden_size "
    "projection_dim word_embed_proj_dim "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width "
    "projection_size classifier_proj_size output_hidden_size": D,
    "intermediate_size d_ff ffn_dim n_inner d_inner encoder_ffn_dim decoder_ffn_dim dff "
    "moe_intermediate_size "
    "shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size "
    "shared_intermediate_size": 48,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads "
    "num_decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok": 2,
    "head_dim d_kv d_head": 8,
    "num_experts num_local_experts n_routed_experts rotary_dim": 4,
    "max_position_embeddings n_positions max_seq_len context_length": 40,
    "vocab_size decoder_vocab_size": V,
    "image_size": 32,
    "patch_size": 8,
}.items():
    SMALL.update(dict.fromkeys(names.split(), value))
TOKENS = {
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "sep_token_id": 2,
    "cls_token_id": 0,
    "decoder_start_token_id": 0,
    "forced_eos_token_id": 2,
}
RANDOM = re.compile("drop|jitter|mask_time_prob|mask_feature_prob")


def settings(kind, **given):
    """The keywords of a small config: the defaults' sizes cut down, and nothing random."""
    defaults, found = hf.CONFIG_MAPPING[kind]().to_dict(), {}
    for key, value in defaults.items():
        if (key in SMALL and type(value) is int) or key in ("num_key_value_heads", "vocab_size"):
            found[key] = SMALL[key]
        elif key in TOKENS and (value is not None or key == "pad_token_id"):
            found[key] = TOKENS[key]
        elif RANDOM.search(key) and type(value) is float:
            found[key] = 0.0
    return {**found, **given}


def config(kind, **given):
    return hf.CONFIG_MAPPING[kind](**settings(kind, **given))


def make(maker, cfg):
    maker = getattr(hf, maker)
    build = getattr(maker, "from_config", None) or maker._from_config
    has_experts = any("expert" in key for key in cfg.to_dict())
    # The grouped product has no float64.
    return build(cfg, **{"experts_implementation": "eager"} if has_experts else {})


def padding(length=T, least=3):
    lengths = torch.randint(least, length, (N,))
    lengths[::4] = length
    return (torch.arange(length) < lengths[:, None]).long()


def text(length=T, prefix=""):
    mask = padding(length)
    ids = (
        torch.randint(5, V - 5, (N, length))
        .scatter(1, mask.sum(1, keepdim=True) - 1, 2)
        .where(mask > 0, 1)
    )
    return {prefix + "input_ids": ids, prefix + "attention_mask": mask}


def pixels(side=32):
    return {"pixel_values": torch.randn(N, 3, side, side)}


def add(builder, kinds, suffix="", **given):
    for kind in kinds.split():
        ZOO[kind + suffix] = functools.partial(builder, kind, **given)


def case(builder):
    ZOO[builder.__name__] = builder
    return builder


# Text


def causal(kind, maker="AutoModelForCausalLM", length=T, **given):
    inputs = text(length)
    return Case(make(maker, config(kind, **given)), inputs, mask=inputs["attention_mask"])


def classifier(kind, length=T, **given):
    return Case(
        make("AutoModelForSequenceClassification", config(kind, num_labels=3, **given)),
        text(length),
    )


def seq2seq(kind, **given):
    inputs = {**text(), **text(6, "decoder_")}
    return Case(
        make("AutoModelForSeq2SeqLM", config(kind, **given)),
        inputs,
        mask=inputs["decoder_attention_mask"],
    )


add(
    causal,
    "llama qwen2 qwen3 gemma mistral phi phi3 gpt_neox opt bloom falcon gpt2 gptj "
    "gpt_bigcode starcoder2 stablelm olmo olmo2 "
    "cohere granite smollm3 glm4 mpt codegen biogpt persimmon nemotron ctrl openai-gpt "
    "rwkv",
)
add(causal, "gemma2 gemma3_text cohere2 olmo3", sliding_window=6)
add(causal, "gpt_neo", attention_types=[[["global", "local"], 1]], window_size=4)
add(causal, "falcon", "-alibi", alibi=True, multi_query=False, parallel_attn=False)
add(causal, "lfm2", layer_types=["conv", "full_attention"], block_multiple_of=8)
add(causal, "recurrent_gemma", num_hidden_layers=3, attention_window_size=4)
add(
    causal,
    "gemma3n_text",
    num_hidden_layers=2,
    vocab_size_per_layer_input=V,
    hidden_size_per_layer_input=8,
    laurel_rank=4,
    intermediate_size=48,
    num_kv_shared_layers=0,
    activation_sparsity_pattern=[0.9, 0.0],
    layer_types=["sliding_attention", "full_attention"],
)
add(causal, "mamba falcon_mamba", state_size=4, intermediate_size=2 * D)
add(causal, "mamba2", state_size=4, num_heads=8, n_groups=1, chunk_size=4)
add(
    causal,
    "jamba",
    num_experts=1,
    num_experts_per_tok=1,
    attn_layer_period=2,
    attn_layer_offset=1,
    use_mamba_kernels=False,
    mamba_d_state=4,
)
LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
}
add(causal, "qwen3_5_text", **LINEAR)
add(causal, "mixtral qwen2_moe qwen3_moe olmoe phimoe granitemoe jetmoe gpt_oss llama4_text")
add(
    causal,
    "deepseek_v3",
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
    q_lora_rank=8,
    kv_lora_rank=8,
    qk_rope_head_dim=8,
    qk_nope_head_dim=8,
    v_head_dim=8,
    num_key_value_heads=4,
)
add(
    classifier,
    "bert roberta xlm-roberta modernbert deberta distilbert electra albert mpnet convbert "
    "roformer layoutlm squeezebert "
    "rembert ernie megatron-bert xlnet",
)
add(
    classifier,
    "deberta-v2",
    relative_attention=True,
    pos_att_type=["p2c", "c2p"],
    position_buckets=8,
    norm_rel_ebd="layer_norm",
    share_att_key=True,
    position_biased_input=False,
)  # as DeBERTa-v3 has it
add(classifier, "longformer", attention_window=4)
add(classifier, "big_bird", attention_type="original_full")
add(classifier, "big_bird", "-sparse", length=40, block_size=4, num_random_blocks=1)
add(classifier, "mobilebert", intra_bottleneck_size=16, num_feedforward_networks=2)
add(classifier, "funnel", block_sizes=[1, 1], architectures=["FunnelBaseModel"])
add(
    classifier,
    "esm",
    position_embedding_type="rotary",
    vocab_size=V,
    mask_token_id=4,
    token_dropout=True,
)
add(classifier, "xlm flaubert", pad_index=1)
add(classifier, "llama gpt2 qwen3 bart", "-classifier")
add(causal, "bert modernbert deberta-v2 albert", "-mlm", maker="AutoModelForMaskedLM")
add(causal, "bert", "-tokens", maker="AutoModelForTokenClassification")
add(seq2seq, "t5 mt5 umt5 bart mbart marian pegasus m2m_100 blenderbot")
add(seq2seq, "switch_transformers", num_sparse_encoder_layers=1, expert_capacity=3)
add(seq2seq, "nllb-moe", encoder_sparse_step=1, decoder_sparse_step=1, expert_capacity=9)
add(seq2seq, "longt5", local_radius=2)


@case
def fnet():
    return Case(
        make("AutoModelForSequenceClassification", config("fnet")),
        {"input_ids": text()["input_ids"]},
    )


@case
def bert_qa():
    return Case(
        make("AutoModelForQuestionAnswering", config("bert")),
        text(),
        lambda out: torch.stack([out.start_logits, out.end_logits], 2),
    )


@case
def bert_choice():
    first, second = text(), text()
    return Case(
        make("AutoModelForMultipleChoice", config("bert")),
        {key: torch.stack([first[key], second[key]], 1) for key in first},
    )


@case
def clip_text():
    return Case(
        make("CLIPTextModelWithProjection", config("clip_text_model")),
        text(),
        lambda out: out.text_embeds,
    )


@case
def siglip_text():
    return Case(
        make("SiglipTextModel", config("siglip_text_model")), text(), lambda out: out.pooler_output
    )


# Images


def vision(kind, maker="AutoModelForImageClassification", side=32, read=None, **given):
    return Case(make(maker, config(kind, **given)), pixels(side), read)


TWO = {"depths": [1, 1], "hidden_sizes": [16, 32]}
add(vision, "deit", maker="DeiTForImageClassification")
add(vision, "vit dinov2 dinov2_with_registers ijepa")
add(
    vision,
    "dinov3_vit",
    maker="AutoModel",
    pos_embed_rescale=None,
    read=lambda out: out.pooler_output,
)
add(
    vision,
    "dinov3_vit",
    "-registers",
    maker="AutoModel",
    num_register_tokens=4,
    pos_embed_rescale=None,
    read=lambda out: out.pooler_output,
)
add(vision, "beit data2vec-vision", use_relative_position_bias=True)
add(
    vision,
    "swin swinv2",
    embed_dim=16,
    depths=[2, 2],
    num_heads=[2, 4],
    window_size=2,
    patch_size=4,
)
add(vision, "convnext convnextv2", num_stages=2, patch_size=4, **TWO)
add(vision, "resnet", embedding_size=16, **TWO)
add(vision, "regnet", embedding_size=16, groups_width=8, **TWO)
add(vision, "bit", embedding_size=16, num_groups=2, **TWO)
add(vision, "mobilenet_v2", depth_multiplier=0.25)
add(vision, "efficientnet", width_coefficient=0.25, depth_coefficient=0.3, hidden_dim=320)
add(
    vision,
    "mobilevit",
    side=64,
    image_size=64,
    patch_size=2,
    hidden_sizes=[16, 16, 16],
    neck_hidden_sizes=[8, 8, 8, 16, 16, 16, 32],
)
add(
    vision,
    "cvt",
    embed_dim=[8, 16, 16],
    num_heads=[1, 2, 2],
    depth=[1, 2, 3],
    drop_path_rate=[0.0] * 3,
)
add(vision, "poolformer", depths=[1] * 4, hidden_sizes=[8, 8, 16, 16])
add(
    vision, "focalnet", embed_dim=16, patch_size=4, focal_levels=[2, 2], focal_windows=[3, 3], **TWO
)
add(vision, "pvt_v2", depths=[1] * 4, hidden_sizes=[8, 8, 20, 16])
add(
    vision,
    "levit",
    maker="LevitForImageClassification",
    side=64,
    image_size=64,
    patch_size=16,
    hidden_sizes=[16, 32, 48],
    num_attention_heads=[1, 2, 3],
    depths=[1, 1, 1],
    key_dim=[8, 8, 8],
)
add(
    vision,
    "segformer",
    maker="AutoModelForSemanticSegmentation",
    depths=[1] * 4,
    hidden_sizes=[8, 8, 20, 16],
    decoder_hidden_size=16,
)
add(
    vision,
    "yolos",
    maker="AutoModelForObjectDetection",
    image_size=[32, 32],
    num_detection_tokens=3,
    read=lambda out: torch.cat([out.logits, out.pred_boxes], 2),
)
add(
    vision,
    "clip_vision_model",
    maker="CLIPVisionModelWithProjection",
    read=lambda out: out.image_embeds,
)
add(vision, "siglip_vision_model", maker="SiglipVisionModel", read=lambda out: out.pooler_output)


@case
def dpt():
    sizes = {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "num_hidden_layers": 4}
    built = vision("dpt", "AutoModelForDepthEstimation", backbone_out_indices=[0, 1, 2, 3], **sizes)
    nn.init.ones_(built.model.head.head[-2].bias)  # or the last ReLU may let nothing through
    return built._replace(read=lambda out: out.predicted_depth)


@case
def vit_mae():
    cfg = config(
        "vit_mae",
        decoder_hidden_size=D,
        decoder_intermediate_size=48,
        decoder_num_hidden_layers=1,
        decoder_num_attention_heads=4,
    )
    return Case(make("ViTMAEForPreTraining", cfg), {**pixels(), "noise": torch.rand(N, 16)})


@case
def detr():
    backbone = config("resnet", embedding_size=16, out_features=["stage2"], **TWO)
    cfg = hf.DetrConfig(
        backbone_config=backbone,
        d_model=D,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        num_queries=3,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        dropout=0.0,
    )
    mask = padding(32, 16)[:, None].expand(N, 32, 32).clone()
    return Case(
        make("DetrForObjectDetection", cfg),
        {**pixels(), "pixel_mask": mask},
        lambda out: torch.cat([out.logits, out.pred_boxes], 2),
    )


def video(kind):
    return Case(
        make("AutoModelForVideoClassification", config(kind, num_frames=2, image_size=16)),
        {"pixel_values": torch.randn(N, 2, 3, 16, 16)},
    )


add(video, "videomae")


# Sound


def waveform(kind, maker="AutoModelForCTC", **given):
    small = {
        "conv_dim": [16, 16],
        "conv_stride": [4, 2],
        "conv_kernel": [8, 4],
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    }
    mask = padding(400, 250)
    return Case(
        make(maker, config(kind, **small, **given)),
        {"input_values": torch.randn(N, 400) * mask, "attention_mask": mask},
    )


add(waveform, "wav2vec2 wav2vec2-conformer")
add(
    waveform,
    "wav2vec2",
    "-classifier",
    maker="AutoModelForAudioClassification",
    feat_extract_norm="layer",
    do_stable_layer_norm=True,
)


@case
def wav2vec2_unmasked():
    built = waveform("wav2vec2")
    return built._replace(inputs={"input_values": built.inputs["input_values"]})


@case
def whisper():
    cfg = config(
        "whisper",
        num_mel_bins=6,
        max_source_positions=12,
        max_target_positions=16,
        suppress_tokens=None,
        begin_suppress_tokens=None,
    )
    inputs = {"input_features": torch.randn(N, 6, 24), **text(prefix="decoder_")}
    return Case(
        make("WhisperForConditionalGeneration", cfg), inputs, mask=inputs["decoder_attention_mask"]
    )


@case
def speech_to_text():
    cfg = config(
        "speech_to_text",
        input_feat_per_channel=6,
        conv_channels=16,
        max_source_positions=40,
        max_target_positions=16,
    )
    inputs = {
        "input_features": torch.randn(N, 24, 6),
        "attention_mask": padding(24, 12),
        **text(prefix="decoder_"),
    }
    return Case(
        make("Speech2TextForConditionalGeneration", cfg),
        inputs,
        mask=inputs["decoder_attention_mask"],
    )


@case
def ast():
    cfg = config(
        "audio-spectrogram-transformer",
        max_length=24,
        num_mel_bins=16,
        frequency_stride=4,
        time_stride=4,
    )
    return Case(make("ASTForAudioClassification", cfg), {"input_values": torch.randn(N, 24, 16)})


# Images with text


def with_image_tokens(count):
    inputs = text()
    inputs["input_ids"] = torch.cat([torch.full((N, count), V - 1), inputs["input_ids"]], 1)
    inputs["attention_mask"] = torch.cat([torch.ones(N, count).long(), inputs["attention_mask"]], 1)
    return {**inputs, **pixels(16)}


@case
def llava():
    cfg = hf.LlavaConfig(
        vision_config=config("clip_vision_model", image_size=16),
        text_config=config("llama"),
        image_token_index=V - 1,
        image_seq_length=4,
    )
    inputs = with_image_tokens(4)
    return Case(make("LlavaForConditionalGeneration", cfg), inputs, mask=inputs["attention_mask"])


@case
def llava_frozen_vision():
    built = llava()
    for name, param in built.model.named_parameters():
        param.requires_grad_("vision_tower" not in name and "projector" not in name)
    return built


@case
def gemma3_text_only():
    """The multimodal class, which Gemma 3's checkpoints from 4B on load as, given text alone."""
    cfg = hf.Gemma3Config(
        vision_config=config("siglip_vision_model", image_size=16),
        text_config=config("gemma3_text"),
        mm_tokens_per_image=4,
        image_token_index=V - 1,
        boi_token_index=V - 2,
        eoi_token_index=V - 3,
    )
    inputs = {**text(), "token_type_ids": torch.zeros(N, T).long()}
    return Case(make("Gemma3ForConditionalGeneration", cfg), inputs, mask=inputs["attention_mask"])


@case
def blip():
    cfg = hf.BlipConfig(
        text_config=settings("blip_text_model", encoder_hidden_size=D),
        vision_config=settings("blip_vision_model"),
    )
    inputs = {**pixels(), **text()}
    return Case(make("BlipForConditionalGeneration", cfg), inputs, mask=inputs["attention_mask"])


@case
def trocr():
    cfg = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(config("vit"), config("trocr"))
    inputs = {**pixels(), **text(prefix="decoder_")}
    return Case(hf.VisionEncoderDecoderModel(cfg), inputs, mask=inputs["decoder_attention_mask"])


@case
def layoutlmv3():
    cfg = config("layoutlmv3", coordinate_size=4, shape_size=8, input_size=16)
    corner = torch.randint(400, (N, T, 2))
    return Case(
        make("LayoutLMv3ForSequenceClassification", cfg),
        {**text(), "bbox": torch.cat([corner, corner + 50], 2), **pixels(16)},
    )


@case
def clip_embeddings():
    """Both towers, with a loss on each pair's own embeddings."""
    cfg = hf.CLIPConfig(
        text_config=settings("clip_text_model"),
        vision_config=settings("clip_vision_model"),
        projection_dim=D,
    )
    return Case(
        make("CLIPModel", cfg),
        {**text(), **pixels()},
        lambda out: out.text_embeds * out.image_embeds,
    )


def with_vision(kind, maker, vision, text, **given):
    towers = {"vision_config": settings(vision, image_size=16), "text_config": config(text)}
    cfg = hf.CONFIG_MAPPING[kind](**towers, image_token_id=V - 1, **given)
    inputs = with_image_tokens(4)
    return Case(make(maker, cfg), inputs, mask=inputs["attention_mask"])


@case
def idefics3():
    """It picks the images that are not padding, of which the examples have one or two."""
    options = {"scale_factor": 1, "pad_token_id": 1}
    built = with_vision(
        "idefics3", "AutoModelForImageTextToText", "idefics3_vision", "llama", **options
    )
    built.inputs["pixel_values"] = torch.randn(N, 2, 3, 16, 16)
    built.inputs["pixel_values"][1:, 1] = 0
    built.inputs["input_ids"][0, 4:8] = V - 1
    return built


# Time series


def patches(kind, maker, **given):
    cfg = config(
        kind,
        num_input_channels=3,
        context_length=16,
        patch_length=4,
        patch_stride=4,
        prediction_length=4,
        **given,
    )
    inputs = {
        "past_values": torch.randn(N, 16, 3),
        "past_observed_mask" if kind == "patchtst" else "observed_mask": padding(16, 8)[..., None]
        .repeat(1, 1, 3)
        .float(),
    }
    return Case(make(maker, cfg), inputs, lambda out: out.prediction_outputs)


add(patches, "patchtst", maker="PatchTSTForPrediction")
add(patches, "patchtsmixer", maker="PatchTSMixerForPrediction")


DROPOUTS = "dropout attention_dropout activation_dropout encoder_layerdrop decoder_layerdrop"


def forecaster(kind, **given):
    cfg = hf.CONFIG_MAPPING[kind](
        prediction_length=4,
        context_length=T,
        lags_sequence=[1, 2],
        num_time_features=2,
        d_model=16,
        **given,
        **dict.fromkeys(DROPOUTS.split(), 0.0),
    )
    inputs = {
        "past_values": torch.randn(N, T + 2),
        "past_time_features": torch.randn(N, T + 2, 2),
        "past_observed_mask": padding(T + 2, 6).float(),
        "future_values": torch.randn(N, 4),
        "future_time_features": torch.randn(N, 4, 2),
    }
    return Case(make("AutoModel", cfg), inputs, lambda out: out.last_hidden_state)


add(forecaster, "time_series_transformer")
add(forecaster, "time_series_transformer", "-std", scaling="std")
add(forecaster, "informer", attention_type="full", scaling="std")
