"""The published weights of ResNets and transformers, renamed and reshaped for these models."""

import functools
import json
import math
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxbounds._io import as_path, reading
from jaxbounds.checkpoints import last_step, read_leaves, weights_in
from jaxbounds.models._config import model_of
from jaxbounds.models._decoder import Decoder
from jaxbounds.models._resnet import ResNet
from jaxbounds.models._transformer import Transformer

_TORCH_MODULES = {"downsample": "downsample.0", "downsample_bn": "downsample.1"}
_TORCH_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def load_resnet(model: ResNet, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a ResNet's weights from a safetensors file with timm's or torchvision's names.

    The model then expects what the PyTorch one did (for ImageNet, images standardized by channel), with channels last.
    For example, with `path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")`,
    `load_resnet(ResNet18(), path)` gives the pretrained ResNet-18.

    Args:
        model: The architecture that the file was saved from.
        path: The safetensors file, or the index of its shards.

    Returns:
        The model's variables, `params` and `batch_stats`, in float32.

    Raises:
        ValueError: If the file cannot be read, or a tensor is missing, left over or of another shape.
    """
    leaves = read_leaves(last_step(path))
    tensors = {name: _from_torch(name, t) for name, t in leaves.items() if not name.endswith("num_batches_tracked")}
    stem = tensors.get("conv1.weight")
    channels = stem.shape[2] if stem is not None and stem.ndim == 4 else 3
    shapes = jax.eval_shape(model.init, jax.random.key(0), jax.ShapeDtypeStruct((1, 32, 32, channels), jnp.float32))
    advice = "Check stage_sizes, num_classes, width, bottleneck and small_images."
    return _filled(traverse_util.flatten_dict(shapes), _torch_name, tensors, f"{path} does not fit this ResNet", advice)


def _torch_name(key: tuple[str, ...]) -> str:
    _collection, *modules, leaf = key
    return ".".join([*(_TORCH_MODULES.get(name, name.replace("_", ".")) for name in modules), _TORCH_LEAVES[leaf]])


def _filled(
    kinds: dict[Any, Any], name_of: Callable[[Any], str], tensors: dict[str, np.ndarray], misfit: str, advice: str
) -> dict[str, Any]:
    """The nested tree of a model's flat `kinds`. Each tensor is let go once it is copied."""
    shapes = {name_of(key): kind.shape for key, kind in kinds.items()}
    faults = [f"it lacks {name}" for name in shapes if name not in tensors]
    faults += [f"the model has no place for {name}" for name in sorted(tensors) if name not in shapes]
    faults += [
        f"{name} has shape {tensors[name].shape} in Flax's layout, not {shape}"
        for name, shape in shapes.items()
        if name in tensors and tensors[name].shape != shape
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(f"{misfit}: {'; '.join(faults[:3])}{more}. {advice}")
    arrays = {key: jnp.asarray(tensors.pop(name_of(key)).astype(np.float32, copy=False)) for key in kinds}
    return traverse_util.unflatten_dict(arrays)


_BLOCK = (
    "attention/query",
    "attention/key",
    "attention/value",
    "attention/out",
    "norm_1",
    "norm_2",
    "mlp_in",
    "mlp_out",
)


def _names(block: str, within: str, **others: str) -> dict[str, str]:
    inner = zip(_BLOCK, within.split(), strict=True)
    return {f"block_#.{ours}": f"{block}.#.{theirs}" for ours, theirs in inner} | others


_DISTILBERT = _names(
    "transformer.layer",
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm output_layer_norm "
    "ffn.lin1 ffn.lin2",
    tokens="embeddings.word_embeddings",
    positions="embeddings.position_embeddings.weight",
    norm="embeddings.LayerNorm",
    hidden_head="pre_classifier",
    head="classifier",
)
_VIT = _names(
    "encoder.layer",
    "attention.attention.query attention.attention.key attention.attention.value attention.output.dense "
    "layernorm_before layernorm_after intermediate.dense output.dense",
    patches="embeddings.patch_embeddings.projection",
    positions="embeddings.position_embeddings",
    class_token="embeddings.cls_token",
    norm="layernorm",
    head="classifier",
)
_NEWER_VIT = _VIT | _names(
    "layers",
    "attention.q_proj attention.k_proj attention.v_proj attention.o_proj layernorm_before layernorm_after "
    "mlp.fc1 mlp.fc2",
)
_OF_DECODERS = {
    r"(h|layers)\.(?=\d)": "block_",
    r"(wte|embed_tokens)\.": "tokens.",
    r"wpe\.weight": "positions",
    r"ln_f\.": "norm.",
}
_PREFIX = re.compile(r"^(vit\.|distilbert\.|model\.|transformer\.(?!layer))")
# Buffers that hold no weights.
_IGNORED = (".attn.bias", ".attn.masked_bias", ".position_ids", ".inv_freq")


def from_pretrained(folder: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    """Read a model from a Hugging Face folder: GPT-2 or a Llama, or DistilBERT or ViT with its classifier.

    For example, `from_pretrained(huggingface_hub.snapshot_download("distilbert/distilgpt2"))` gives distilgpt2.

    Args:
        folder: It holds `config.json`, and the weights as safetensors, which may be in shards.

    Returns:
        A linen module and its variables, in float32. `model.apply(params, tokens)` gives logits, and takes an
        `attention_mask` too. A ViT takes images with the channels last, of the size that it was trained on.

    Raises:
        ValueError: The family or one of its settings is not implemented, or the weights do not fit `config.json`.
    """
    folder = as_path(folder)
    if not (file := folder / "config.json").exists():
        raise ValueError(
            f"{folder} is no folder with a config.json. To fetch a model by name, call "
            "huggingface_hub.snapshot_download(name), which gives its folder."
        )
    with reading(file):
        model = model_of(json.loads(file.read_bytes()))
    leaves = read_leaves(weights_in(folder))
    tensors = {_PREFIX.sub("", name): leaves.pop(name) for name in list(leaves) if not name.endswith(_IGNORED)}
    tensors, name_of = _for_decoder(model, tensors) if isinstance(model, Decoder) else _for_encoder(model, tensors)
    shapes = traverse_util.flatten_dict(jax.eval_shape(model.init, jax.random.key(0), _input(model, tensors))["params"])
    for key, kind in shapes.items():
        # Flax keeps an axis for the heads, and no batch axis on the positions.
        name, is_split = name_of(key), key[0].endswith(("attention", "positions"))
        if name in tensors and tensors[name].size == kind.size and is_split:
            tensors[name] = tensors[name].reshape(kind.shape)
    advice = "Are they both of one model?"
    return model, {"params": _filled(shapes, name_of, tensors, f"the weights do not fit {file}", advice)}


def _for_decoder(model: Decoder, given: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], Any]:
    """GPT-2's blocks have Flax's layout. A tied matrix may be saved under either of its names, or both."""
    tensors = {}
    for name in list(given):
        ours = functools.reduce(lambda name, rule: re.sub(f"^{rule[0]}", rule[1], name), _OF_DECODERS.items(), name)
        is_turned = model.frequencies is not None and ours.startswith("block_")
        tensors[ours] = given.pop(name).T if is_turned else given.pop(name)
    if (head := tensors.pop("lm_head.weight", None)) is not None:
        table = tensors.setdefault("tokens.weight", head) if model.tied else None
        if table is not None and not np.array_equal(head, table):
            raise ValueError("config.json says tie_word_embeddings, but the head and the table of tokens differ")
        tensors |= {} if model.tied else {"lm_head.weight": head.T}
    return tensors, functools.partial(_their_name, names={})


def _for_encoder(model: Transformer, given: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], Any]:
    names = _DISTILBERT if not model.patch else _NEWER_VIT if any(n.startswith("layers.") for n in given) else _VIT
    return {n: _from_torch(n, given.pop(n)) for n in list(given)}, functools.partial(_their_name, names=names)


def _their_name(key: tuple[str, ...], names: dict[str, str]) -> str:
    module = "/".join(key[:-1] or key)
    number = re.match(r"block_(\d+)", module)
    name = names.get(re.sub(r"^block_\d+", "block_#", module), module).replace("#", number[1] if number else "")
    return name if len(key) == 1 else f"{name}.{'bias' if key[-1] == 'bias' else 'weight'}"


def _from_torch(name: str, tensor: np.ndarray) -> np.ndarray:
    """PyTorch puts a layer's outputs first. A table has a row for each token in both."""
    return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor if "embeddings." in name else tensor.T


def _input(model: Decoder | Transformer, tensors: dict[str, np.ndarray]) -> jax.ShapeDtypeStruct:
    if isinstance(model, Decoder) or not model.patch:
        return jax.ShapeDtypeStruct((1, 1), jnp.int32)
    positions = tensors.get(_VIT["positions"], np.empty((2, 1))).shape[-2]
    channels = tensors.get(f"{_VIT['patches']}.weight", np.empty((3, 1))).shape[-2]
    side = model.patch * max(1, math.isqrt(positions - 1))
    return jax.ShapeDtypeStruct((1, side, side, channels), jnp.float32)
