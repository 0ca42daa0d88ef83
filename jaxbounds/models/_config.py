"""The model that a Hugging Face `config.json` describes. A setting that is left out has its default there."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxbounds._base import listed
from jaxbounds.models._decoder import ACTIVATIONS, Decoder
from jaxbounds.models._transformer import Transformer

# Each of these changes what a model computes, unless it is absent, false or empty.
_NOT_IMPLEMENTED = (
    "add_cross_attention",
    "auto_map",
    "is_encoder_decoder",
    "pruned_heads",
    "quantization_config",
    "rope_interleaved",
    "sliding_window",
)


def model_of(config: Mapping[str, Any]) -> Decoder | Transformer:
    families = {
        "gpt2": (_gpt2, "GPT2LMHeadModel"),
        "llama": (_llama, "LlamaForCausalLM"),
        "distilbert": (_distilbert, "DistilBertForSequenceClassification"),
        "vit": (_vit, "ViTForImageClassification"),
    }
    build: Any
    build, architecture = families[_one_of(config, "model_type", None, families)]
    _one_of(
        {"architectures": (config.get("architectures") or [None])[0]}, "architectures", architecture, [architecture]
    )
    for setting in (setting for setting in _NOT_IMPLEMENTED if config.get(setting)):
        raise ValueError(f"its setting {setting}={config[setting]!r:.80} is not implemented")
    return build({key: value for key, value in config.items() if value is not None})


def _one_of(config: Mapping[str, Any], setting: str, default: Any, known: Collection[Any]) -> Any:
    value = default if config.get(setting) is None else config[setting]
    if value not in list(known):
        raise ValueError(
            f"its setting {setting}={value!r} is not implemented; known are {listed([str(each) for each in known], 9)}"
        )
    return value


def _gpt2(config: Mapping[str, Any]) -> Decoder:
    aliases = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    aliases["max_position_embeddings"] = "n_positions"
    config = {**config, **{own: config[alias] for alias, own in aliases.items() if alias in config}}
    width, heads = config.get("n_embd", 768), config.get("n_head", 12)
    scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx")
    return Decoder(
        vocabulary=config.get("vocab_size", 50257),
        width=width,
        mlp_width=config.get("n_inner", 4 * width),
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        length=config.get("n_positions", 1024),
        score_scales=tuple(scale / (index + 1 if by_depth else 1) for index in range(config.get("n_layer", 12))),
        frequencies=None,
        activation=_one_of(config, "activation_function", "gelu_new", ACTIVATIONS),
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        tied=config.get("tie_word_embeddings", True),
    )


def _llama(config: Mapping[str, Any]) -> Decoder:
    width, heads = config.get("hidden_size", 4096), config.get("num_attention_heads", 32)
    head_size = config.get("head_dim", width // heads)
    return Decoder(
        vocabulary=config.get("vocab_size", 32000),
        width=width,
        mlp_width=config.get("intermediate_size", 11008),
        heads=heads,
        key_heads=config.get("num_key_value_heads", heads),
        head_size=head_size,
        length=config.get("max_position_embeddings", 2048),
        score_scales=(head_size**-0.5,) * config.get("num_hidden_layers", 32),
        frequencies=tuple(_frequencies(config, head_size).tolist()),
        activation=_one_of(config, "hidden_act", "silu", ACTIVATIONS),
        epsilon=config.get("rms_norm_eps", 1e-6),
        tied=config.get("tie_word_embeddings", False),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )


def _frequencies(config: Mapping[str, Any], head_size: int) -> np.ndarray:
    holder = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {**config, **config.get("rope_parameters", {}), **config.get("rope_scaling", {})}
    _one_of(rope, "partial_rotary_factor", 1, [1])
    kind = {f"{holder}.rope_type": rope.get("rope_type", rope.get("type"))}
    kind = _one_of(kind, f"{holder}.rope_type", "default", ["default", "linear", "llama3"])
    plain = float(rope.get("rope_theta", 10000)) ** (-np.arange(0, head_size, 2) / head_size)
    if kind != "llama3":
        return plain / (1 if kind == "default" else rope["factor"])
    # Waves that are long beside the original context are slowed, short ones are kept, and those between are mixed.
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return plain * (kept + (1 - kept) / rope["factor"])


def _encoder(config: Mapping[str, Any], activation: str, width: int, mlp_width: int, **fields: Any) -> Transformer:
    return Transformer(
        width=width,
        mlp_ratio=mlp_width / width,
        num_classes=len(config["id2label"]) if "id2label" in config else config.get("num_labels", 2),
        approximate_gelu=_one_of(config, activation, "gelu", ["gelu", "gelu_new", "gelu_pytorch_tanh"]) != "gelu",
        **fields,
    )


def _distilbert(config: Mapping[str, Any]) -> Transformer:
    return _encoder(
        config,
        "activation",
        config.get("dim", 768),
        config.get("hidden_dim", 3072),
        depth=config.get("n_layers", 6),
        heads=config.get("n_heads", 12),
        vocabulary=config.get("vocab_size", 30522),
        length=config.get("max_position_embeddings", 512),
        norm_first=False,
        hidden_head=True,
        epsilon=1e-12,
    )


def _vit(config: Mapping[str, Any]) -> Transformer:
    _one_of(config, "qkv_bias", True, [True])
    for setting in (name for name in ("patch_size", "image_size") if not isinstance(config.get(name, 0), int)):
        raise ValueError(f"its setting {setting}={config[setting]!r} is not implemented; it must be one number")
    return _encoder(
        config,
        "hidden_act",
        config.get("hidden_size", 768),
        config.get("intermediate_size", 3072),
        depth=config.get("num_hidden_layers", 12),
        heads=config.get("num_attention_heads", 12),
        patch=config.get("patch_size", 16),
        epsilon=config.get("layer_norm_eps", 1e-12),
    )
