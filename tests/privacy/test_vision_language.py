"""Models for text with images of any size take one pass, with their images worked singly."""

import functools

import pytest
import torch
import zoo
from one_pass_support import assert_refused, private, summed
from run_support import definition, one_step
from test_zoo import checkpointed, with_lora
from torch.nn.utils.rnn import pad_sequence
from zoo import D, V, config, hf, settings

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGE, BOUND = V - 1, 0.1
SIDES = [[(2, 4)], [(4, 2), (2, 2)], [(4, 6)], [(2, 2)]]  # of each record's images, in patches
ONE_EACH = [sides[:1] for sides in SIDES]
PINPOINTS = {"image_grid_pinpoints": [[16, 16], [16, 32], [32, 16], [32, 48]]}


def grid(sides):
    """The patches of all images one after another."""
    grids = torch.tensor([(1, *side) for side in sides])
    return {"pixel_values": torch.randn(int(grids.prod(1).sum()), 24), "image_grid_thw": grids}


def canvas(sides):
    sizes = 8 * torch.tensor(sides).clamp(min=torch.tensor([2, 4]))
    return {"pixel_values": torch.randn(len(sides), 3, 48, 48), "image_sizes": sizes}


def tiles(sides):
    sizes = 8 * torch.tensor(sides) - torch.tensor([1, 0])
    return {"pixel_values": torch.randn(len(sides), 7, 3, 16, 16), "image_sizes": sizes}


def squares(sides):
    return {"pixel_values": torch.randn(len(sides), 3, 16, 16)}


def padded(sides):
    """Images of zeros fill the record up."""
    images = torch.randn(1, 2, 3, 16, 16)
    images[:, len(sides) :] = 0
    return {"pixel_values": images}


def like_qwen(kind, sections=(2, 1, 1), text=None, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    sizes = {"depth": 2, "patch_size": 2, "hidden_size": D, "num_heads": 4, "intermediate_size": 48}
    towers = {
        "text_config": settings(f"{kind}_text", rope_parameters=rope, **text or {}),
        "vision_config": sizes | {"out_hidden_size": D} | vision,
    }
    return hf.CONFIG_MAPPING[kind](**towers, image_token_id=IMAGE, video_token_id=V - 2)


def towers(kind, vision, text="llama", side=16, **given):
    both = {"vision_config": settings(vision, image_size=side), "text_config": config(text)}
    both["vision_config"] |= {"model_type": vision, "patch_size": 8}
    name = hf.CONFIG_MAPPING[kind].attribute_map.get("image_token_id", "image_token_id")
    return hf.CONFIG_MAPPING[kind](**both, **{name: IMAGE}, **given)


DEEP = {"num_position_embeddings": 9, "deepstack_visual_indexes": [0]}
MODELS = {
    "qwen2_vl": (grid, lambda: like_qwen("qwen2_vl", embed_dim=D)),
    "qwen2_5_vl": (grid, lambda: like_qwen("qwen2_5_vl", window_size=8, fullatt_block_indexes=[1])),
    "qwen3_vl": (grid, lambda: like_qwen("qwen3_vl", **DEEP)),
    "qwen3_vl_moe": (grid, lambda: like_qwen("qwen3_vl_moe", **DEEP)),
    "qwen3_5": (grid, lambda: like_qwen("qwen3_5", (1, 0, 0), zoo.LINEAR, **DEEP)),
    "glm4v": (grid, lambda: like_qwen("glm4v", image_size=8)),
    "pixtral": (
        canvas,
        lambda: towers("llava", "pixtral", "mistral", 48, vision_feature_select_strategy="full"),
    ),
    "mistral3": (canvas, lambda: towers("mistral3", "pixtral", "mistral", 48)),
    "llava_next": (tiles, lambda: towers("llava_next", "clip_vision_model", **PINPOINTS)),
    "llava_onevision": (
        tiles,
        lambda: towers("llava_onevision", "siglip_vision_model", "qwen2", **PINPOINTS),
    ),
    "smolvlm": (padded, lambda: towers("smolvlm", "smolvlm_vision", pad_token_id=1)),
    "idefics3": (padded, lambda: towers("idefics3", "idefics3_vision", pad_token_id=1)),
    "gemma3": (
        squares,
        lambda: towers("gemma3", "siglip_vision_model", "gemma3_text", mm_tokens_per_image=4),
    ),
    "llava": (squares, lambda: towers("llava", "clip_vision_model")),
    "paligemma": (
        squares,
        lambda: towers("paligemma", "siglip_vision_model", "gemma", projection_dim=D),
    ),
    "aya_vision": (squares, lambda: towers("aya_vision", "siglip_vision_model", "cohere2")),
    "internvl": (
        squares,
        lambda: towers("internvl", "internvl_vision", "qwen2"),
    ),
}
QUICK = ("qwen2_vl", "llava_next")


def built(name, change=lambda model: model, sides=SIDES):
    """The model, and records that have a token for each of their images' features."""
    images, make = MODELS[name]
    model = hf.AutoModelForImageTextToText.from_config(make(), experts_implementation="eager")
    records = []
    for row, own in enumerate(sides):
        ids = []
        for side in own:
            features = model.model.get_image_features(**images([side]), return_dict=True)
            ids += [5 + row, *[IMAGE] * sum(each.numel() // D for each in features.pooler_output)]
        record = {k: v.double() if v.is_floating_point() else v for k, v in images(own).items()}
        records.append(record | {"input_ids": torch.tensor([*ids, *range(9, 12 + row)])})
    with torch.no_grad():
        for param in model.parameters():  # so that no layer starts at zero and hides others
            param += 0.05 * torch.randn_like(param)
    return change(model).double().train(), records


def collate(records):
    batch = {key: torch.cat([each[key] for each in records]) for key in records[0]}
    ids = pad_sequence([each["input_ids"] for each in records], True, 1)
    batch |= {"input_ids": ids, "attention_mask": (ids != 1).long()}
    if "image_grid_thw" in batch:
        batch["mm_token_type_ids"] = (ids == IMAGE).long()
    return batch


def losses(model, batch):
    if "gemma" in (kind := model.config.model_type):  # the images' tokens see each other
        is_image = batch["input_ids"] == IMAGE
        batch = batch | {"token_type_ids": (is_image ^ ("pali" in kind)).long()}
    return (model(**batch).logits[..., :5].asinh().sum(2) * batch["attention_mask"]).sum(1)


def engine_on(model, records, collate=collate):
    options = {"poisson_sampling": False, "max_grad_norm": BOUND, "loss_reduction": "sum"}
    run = private(model, data=records, batch=len(records), collate=collate, **options)
    return run, lambda: losses(run.model, next(iter(run.loader))).sum().backward()


def assert_one_pass(model, records, units=None, collate=collate, plain=None):
    expected = definition(model, records, losses, BOUND, plain or collate, units)
    found = one_step(model, records, losses, BOUND, collate, units)
    assert not [text for text in found.warnings if "one at a time" in text]
    assert (found.total - expected).norm() < 1e-5 * BOUND
    if units is None:
        flags = [torch.full((p.numel(),), p.requires_grad) for p in model.parameters()]
        run, backward = engine_on(model, records, collate)
        for _ in range(2):  # the second has no trial on the whole batch
            backward()
            run.optimizer.step()
            assert (summed(run) - expected[torch.cat(flags)]).norm() < 1e-5 * BOUND


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in MODELS])
def test_the_run_and_the_engine_are_exact(name):
    assert_one_pass(*built(name, sides=ONE_EACH if name == "paligemma" else SIDES))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "llava_next"])
def test_with_lora_checkpoints_and_people(name):
    assert_one_pass(*built(name, lambda model: with_lora(checkpointed(model)), ONE_EACH))
    assert_one_pass(*built(name), [0, 1, 1, 2])


def as_a_processor(records, keeps_blanks=False):
    """A batch has images only if one of its records has, and tiles are padded to its most."""
    batch = collate([{"input_ids": each["input_ids"]} for each in records])
    shown = [each for each in records if "pixel_values" in each]
    for key in shown[0].keys() - {"input_ids"} if shown else ():
        batch[key] = pad_sequence([row for each in shown for row in each[key]], True)
    if keeps_blanks is not None and (shown or keeps_blanks):
        blank = torch.zeros(1, 2, 3, 16, 16).double()
        batch["pixel_values"] = torch.cat([each.get("pixel_values", blank) for each in records])
    return batch


@pytest.mark.parametrize(
    ("name", "keeps_blanks"),
    [
        ("llava_next", None),
        ("smolvlm", True),
        slow("smolvlm", False),
        slow("idefics3", True),
        slow("llava", None),
        slow("qwen2_vl", None),
    ],
)
def test_records_without_images_among_those_with_some(name, keeps_blanks):
    model, records = built(name)
    for record in records if name == "llava_next" else ():
        count = 1 + int((record["image_sizes"] / 16).ceil().prod(1).max())
        record["pixel_values"] = record["pixel_values"][:, :count]
    for place in 0, 3:
        records.insert(place, {"input_ids": torch.arange(4, 8 + place)})

    def joined(records, keeps_blanks=keeps_blanks):
        batch = as_a_processor(records, keeps_blanks)
        is_image = (batch["input_ids"] == IMAGE).long()
        return batch | ({"mm_token_type_ids": is_image} if "qwen" in name else {})

    plain = functools.partial(joined, keeps_blanks=keeps_blanks and False)
    if keeps_blanks is None:
        assert_one_pass(model, records, [0, 0, 1, 1, 2, 3], joined, plain)
    assert_one_pass(model, records, None, joined, plain)


def with_hook(hook):
    model, records = built("qwen2_vl")
    model.model.visual.merger.register_forward_hook(lambda layer, args, out: hook(out))
    return model, records


def carrying(keep):
    """Adds something of the image before."""
    kept = [0.0]

    def hook(out):
        out, kept[0] = out + kept[0], keep(out.detach().mean())
        return out

    return hook


@pytest.mark.parametrize("keep", [torch.clone, slow(float)])
def test_a_value_that_goes_from_image_to_image_is_caught(keep):
    model, records = with_hook(carrying(keep))
    with pytest.raises(ValueError, match="carries values"):
        one_step(model, records, losses, BOUND, collate)
    assert_refused(*engine_on(*with_hook(carrying(keep))), r"test_vision_language\.py:\d+")


def test_features_that_go_to_another_example_are_caught():
    model, records = built("qwen2_vl", sides=[[(2, 4)], [(4, 2)], [(2, 4)]])

    def swapped(model, batch):
        features = model.model.get_image_features(batch["pixel_values"], batch["image_grid_thw"])
        features.pooler_output = features.pooler_output[::-1]
        given = {key: value for key, value in batch.items() if key != "pixel_values"}
        return losses(model, given | {"mm_encoder_outputs": {"image": features}})

    found = one_step(model, records, swapped, BOUND, collate)
    assert (found.total - definition(model, records, swapped, BOUND, collate)).norm() < 1e-9
    assert "another's places" in "".join(found.warnings)
