"""The published weights of ResNets, GPT-2, DistilBERT and ViT, renamed and reshaped for these models."""

import math
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxbounds.checkpoints import last_step, read_leaves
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


_GPT2 = _names(
    "h",
    "attn.query attn.key attn.value attn.c_proj ln_1 ln_2 mlp.c_fc mlp.c_proj",
    tokens="wte",
    positions="wpe.weight",
    norm="ln_f",
)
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
_PREFIX = re.compile(r"^(vit\.|distilbert\.|transformer\.(?!layer))")
# Buffers that hold no weights.
_IGNORED = (".attn.bias", ".attn.masked_bias", ".position_ids")


def load_transformer(model: Transformer, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read the weights of GPT-2, DistilBERT or ViT from a safetensors file with Hugging Face's names.

    For example, with `path = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")`,
    `load_transformer(GPT2(depth=6), path)` gives distilgpt2. A file does not say how many heads the model has.

    Args:
        model: The architecture that the file was saved from: `GPT2`, `DistilBERT` or `ViT`.
        path: The safetensors file, or the index of its shards.

    Returns:
        The model's variables, in float32. A ViT takes images with the channels last, of the size it was trained on.

    Raises:
        ValueError: If the file cannot be read, or a tensor is missing, left over or of another shape.
    """
    leaves = read_leaves(last_step(path))
    tensors = {_PREFIX.sub("", name): leaves.pop(name) for name in list(leaves) if not name.endswith(_IGNORED)}
    names = _VIT if model.patch else _DISTILBERT if model.num_classes else _GPT2
    tensors = _unfused(tensors) if names is _GPT2 else {name: _from_torch(name, t) for name, t in tensors.items()}
    shapes = traverse_util.flatten_dict(jax.eval_shape(model.init, jax.random.key(0), _input(model, tensors))["params"])
    theirs = {key: _their_name(key, names) for key in shapes}
    for key, name in theirs.items():
        # Flax keeps an axis for the heads, and no batch axis on the positions.
        if name in tensors and tensors[name].size == shapes[key].size and key[0].endswith(("attention", "positions")):
            tensors[name] = tensors[name].reshape(shapes[key].shape)
    advice = "Check width, depth, num_classes, vocabulary, length and patch."
    return {"params": _filled(shapes, theirs.__getitem__, tensors, f"{path} does not fit this Transformer", advice)}


def _their_name(key: tuple[str, ...], names: dict[str, str]) -> str:
    module = "/".join(key[:-1] or key)
    number = re.match(r"block_(\d+)", module)
    name = names.get(re.sub(r"^block_\d+", "block_#", module), module).replace("#", number[1] if number else "")
    return name if len(key) == 1 else f"{name}.{'bias' if key[-1] == 'bias' else 'weight'}"


def _from_torch(name: str, tensor: np.ndarray) -> np.ndarray:
    """PyTorch puts a layer's outputs first. A table has a row for each token in both."""
    return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor if "embeddings." in name else tensor.T


def _unfused(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """GPT-2 has Flax's layout, but one matrix for the queries, keys and values, and may save its tied head again."""
    if np.array_equal(tensors.get("lm_head.weight", ()), tensors.get("wte.weight", 0)):
        del tensors["lm_head.weight"]
    for name in [name for name in tensors if ".c_attn." in name]:
        parts = zip(("query", "key", "value"), np.array_split(tensors.pop(name), 3, -1), strict=True)
        tensors |= {name.replace("c_attn", role): part for role, part in parts}
    return tensors


def _input(model: Transformer, tensors: dict[str, np.ndarray]) -> jax.ShapeDtypeStruct:
    if not model.patch:
        return jax.ShapeDtypeStruct((1, 1), jnp.int32)
    positions = tensors.get(_VIT["positions"], np.empty((2, 1))).shape[-2]
    channels = tensors.get(f"{_VIT['patches']}.weight", np.empty((3, 1))).shape[-2]
    side = model.patch * max(1, math.isqrt(positions - 1))
    return jax.ShapeDtypeStruct((1, side, side, channels), jnp.float32)
