"""Shrinks the default configuration of any transformers family, and makes inputs for its model."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

LENGTH, PADDING, VOCABULARY = 20, 3, 128
MOST_PARAMETERS = 50_000_000
HEADS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
}
FAMILIES = sorted({family for names in HEADS.values() for family in names})

# The first pattern that matches a setting's whole name gives the most that it may be.
SHALLOW = {
    r".*vocab_size(_per_layer_input|_base)?": VOCABULARY,
    r".*(layers|n_layer)|depth": 2,
    r".*experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r".*experts": 4,
    r"(mamba_)?n_groups?|topk_group": 1,
    r".*sliding_window(_size)?|attention_chunk_size|local_attention|index_topk|indexer_budget|(mamba_)?chunk_size": 8,
    r".*(intermediate|ffn|mlp)_(size|dim)|d_ff|d_inner|dim_feedforward": 64,
    r"max_position_embeddings|n_positions": 512,
    r"max_source_positions|num_queries": LENGTH,
}
WIDTHS = r".*(hidden|embed|embedding|projection|output)_(size|dim)|d_model|n_embd|dim|emb_dim|hidden_size_.*"
NARROW = SHALLOW | {
    r"(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_kv|.*d_head|dim_head|kv_channels|.*lora_rank|.*(d_state|state_size)": 16,
    r"mamba_(n|num)_heads": 8,
    r".*(key_value|kv)_heads": 2,
    r".*heads|n_head": 4,
    WIDTHS: 64,
}
TWO_WIDE_HEADS = SHALLOW | {r".*heads|n_head": 2, r".*lora_rank": 16, WIDTHS: 256}
# What the patterns cannot guess, or a default configuration leaves out.
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "d_model": 64},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 2}},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm5_next_text": {"index_topk": 16},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"num_hidden_layers": 2, "layer_types": ["full_attention", "minimax_m3_sparse"]}
    | {"index_block_size": 4, "index_topk_blocks": 2, "index_n_heads": 2},
    "nemotron": {"num_key_value_heads": 2},
    "patchtsmixer": {"self_attn": True},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}
    | {"indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
    "sam2_hiera_det_model": {"image_size": [256, 256]},
    "xmod": {"default_language": "en_XX"},
}
CHANGES |= {name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text", "ministral")}


def _small(name, value, limits):
    if re.search("token_(id|index)$", name) and value is not None:
        small_id = lambda x: x if x < VOCABULARY else VOCABULARY - 1 - x % 61
        return [small_id(x) for x in value] if isinstance(value, (list, tuple)) else small_id(value)
    limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)
    return min(value, limit) if type(value) is int and limit else value


def _fewer_layers(settings, count_name):
    """Returns the changes that keep the first layer of each kind, and at least two."""
    count = settings.get(count_name)
    per_layer = {name: x for name, x in settings.items() if isinstance(x, list) and len(x) == count}
    if type(count) is not int or count <= 2:
        return {}
    kinds = [str([x[layer] for name, x in per_layer.items() if "type" in name]) for layer in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds}) if len(set(kinds)) > 1 else [0, 1]
    return {name: [x[layer] for layer in kept] for name, x in per_layer.items()} | {count_name: len(kept)}


def _shrunk(config, limits):
    kind = type(config)
    parameters, default = inspect.signature(kind.__init__).parameters, vars(kind(**CHANGES.get(kind.model_type, {})))
    settings = {name: x for name, x in vars(config).items() if name in parameters and not name.startswith("_")}
    small = {name: _small(name, x, limits) for name, x in settings.items()}
    if settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if type(settings.get("image_size")) is type(settings.get("patch_size")) is int and "depths" not in settings:
        small["image_size"] = min(settings["image_size"], 8 * settings["patch_size"])
    small |= _fewer_layers(settings, kind.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    parts = {name: x for name, x in settings.items() if isinstance(x, transformers.PreTrainedConfig)}
    changes = {name: x for name, x in small.items() if name not in parts and x != default.get(name)}
    changes |= {name: x if "depths" in vars(x) else _shrunk(x, limits) for name, x in parts.items()}
    return kind(**changes | CHANGES.get(kind.model_type, {}))


def configurations(family):
    """Yields functions that make ever larger configurations, since some models need their heads' or layers' sizes."""
    default = lambda: transformers.CONFIG_MAPPING[family](**CHANGES.get(family, {}))
    for limits in NARROW, TWO_WIDE_HEADS, SHALLOW:
        yield lambda limits=limits: _shrunk(default(), limits)
    yield default


def build(family, config, implementation):
    head = getattr(transformers, next(head for head, names in HEADS.items() if family in names))
    return head.from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32).eval()


@torch.no_grad()
def randomize(model):
    """With the usual small weights and closed gates, attention is uniform or has no effect on the output."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if isinstance(module, (torch.nn.Linear, torch.nn.Conv2d)) and parameter.dim() > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)


def _images(config):
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    images = torch.randn(2, getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size))
    return [images, images[:, None].repeat(1, min(getattr(config, "num_frames", 2), 16), 1, 1, 1)]


def _patches(config):
    """Returns two images of 4 by 4 patches, flattened, in the shapes that towers take."""
    side, frames = config.patch_size, getattr(config, "temporal_patch_size", 1)
    return [torch.randn(32, 3 * frames * side * side), torch.randn(32, 3, side, side)]


def _spectrograms(config):
    audio = getattr(config, "encoder_config", None) or getattr(config, "audio_config", None) or config
    bins = getattr(audio, "num_mel_bins", None) or getattr(audio, "feature_projection_input_dim", 80)
    return [torch.randn(2, bins, 2 * LENGTH), *(torch.randn(2, 2 * LENGTH, n) for n in (bins, 128, 320))]


def input_choices(model):
    """Yields the inputs that the model might take, with images and sound first."""
    names = list(inspect.signature(model.forward).parameters)
    lengths = {"input_ids": LENGTH, "qformer_input_ids": 5, "decoder_input_ids": 7}
    text = {name: torch.randint(4, 60, (2, length)) for name, length in lengths.items() if name in names}
    if "past_values" in names:
        yield from ({"past_values": torch.randn(2, model.config.context_length, *x)} for x in ([1], []))
    if "pixel_values_videos" in names and not text:
        yield {"pixel_values_videos": _images(model.config)[1]}
    if "grid_thw" in names:
        yield from ({names[0]: x, "grid_thw": torch.tensor([[1, 4, 4]] * 2)} for x in _patches(model.config))
    media = {"pixel_values": _images, "input_features": _spectrograms}
    media["input_values"] = lambda _: [torch.randn(2, 4000), torch.randn(2, 1, 4000)]
    for name in filter(names.__contains__, media):
        yield from ({name: x} | text for x in media[name](model.config))
    if "input_ids" in text:
        yield text
