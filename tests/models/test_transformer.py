"""Tiny random files with Hugging Face's names, against forward passes in NumPy that read those files directly."""

import json
import math
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from scipy.special import erf, softmax

import jaxbounds as jb
from tests.nets import lenient

TOKENS, MASK = np.array([[1, 4, 2, 0], [3, 3, 6, 5]]), np.array([[1, 1, 0, 0], [1, 1, 1, 1]])
IMAGES = np.random.default_rng(0).normal(size=(2, 4, 4, 3)).astype(np.float32)
GPT2 = {"model_type": "gpt2", "n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 7, "n_positions": 5}
BERT = {"model_type": "distilbert", "dim": 8, "hidden_dim": 32, "n_layers": 2, "n_heads": 2, "vocab_size": 7}
BERT |= {"max_position_embeddings": 5}
SIZES = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = {"model_type": "vit", **SIZES, "patch_size": 2, "id2label": {"0": "a", "1": "b", "2": "c"}}
LLAMA = {"model_type": "llama", **SIZES, "vocab_size": 7, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"head_dim": 4, "rope_theta": 9.0, "rope_scaling": None, "rms_norm_eps": 0.1}


class File(dict):
    """Draws each tensor when the forward pass first asks for it."""

    def tensor(self, name, *shape):
        return self.setdefault(name, np.random.default_rng(len(self)).normal(0, 0.5, shape).astype(np.float32))

    def linear(self, name, x, outputs, transposed=True):
        shape = (outputs, x.shape[-1]) if transposed else (x.shape[-1], outputs)
        weight = self.tensor(f"{name}.weight", *shape)
        return x @ (weight.T if transposed else weight) + self.tensor(f"{name}.bias", outputs)

    def norm(self, name, x, epsilon=1e-12):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return x * self.tensor(f"{name}.weight", 8) + self.tensor(f"{name}.bias", 8)


def attention(q, k, v, allowed=True):
    q, k, v = (part.reshape(2, -1, 2, 4) for part in (q, k, v))
    weights = softmax(np.where(allowed, np.einsum("bqhd,bkhd->bhqk", q, k) / 2, -np.inf), -1)
    return np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(2, -1, 8)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def gpt2(file, scales=(1, 1)):
    table = file.tensor("transformer.wte.weight", 7, 8)
    x = np.float64(table[TOKENS]) + file.tensor("transformer.wpe.weight", 5, 8)[:4]
    for block, scale in zip(("transformer.h.0", "transformer.h.1"), scales, strict=True):
        file.tensor(f"{block}.attn.bias", 1, 1, 5, 5)
        parts = np.split(file.linear(f"{block}.attn.c_attn", file.norm(f"{block}.ln_1", x, 1e-5), 24, False), 3, -1)
        x = x + file.linear(
            f"{block}.attn.c_proj", attention(scale * parts[0], *parts[1:], np.tri(4, dtype=bool)), 8, False
        )
        h = file.linear(f"{block}.mlp.c_fc", file.norm(f"{block}.ln_2", x, 1e-5), 32, False)
        h = h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) / 2
        x = x + file.linear(f"{block}.mlp.c_proj", h, 8, False)
    return file.norm("transformer.ln_f", x, 1e-5) @ table.T


def distilbert(file):
    x = np.float64(file.tensor("distilbert.embeddings.word_embeddings.weight", 7, 8)[TOKENS])
    x = x + file.tensor("distilbert.embeddings.position_embeddings.weight", 5, 8)[:4]
    x = file.norm("distilbert.embeddings.LayerNorm", x)
    for block in ("distilbert.transformer.layer.0", "distilbert.transformer.layer.1"):
        h = attention(*(file.linear(f"{block}.attention.{role}_lin", x, 8) for role in "qkv"), MASK[:, None, None] > 0)
        x = file.norm(f"{block}.sa_layer_norm", x + file.linear(f"{block}.attention.out_lin", h, 8))
        h = file.linear(f"{block}.ffn.lin2", gelu(file.linear(f"{block}.ffn.lin1", x, 32)), 8)
        x = file.norm(f"{block}.output_layer_norm", x + h)
    return file.linear("classifier", np.maximum(file.linear("pre_classifier", x[:, 0], 8), 0), 2)


def vit(file):
    name, patches = "vit.embeddings.patch_embeddings.projection", np.float64(IMAGES).reshape(2, 2, 2, 2, 2, 3)
    x = np.einsum("birjsc,ocrs->bijo", patches, file.tensor(f"{name}.weight", 8, 3, 2, 2)).reshape(2, 4, 8)
    first = file.tensor("vit.embeddings.cls_token", 1, 1, 8).repeat(2, 0)
    x = np.concatenate([first, x + file.tensor(f"{name}.bias", 8)], 1)
    x = x + file.tensor("vit.embeddings.position_embeddings", 1, 5, 8)
    for block in ("vit.encoder.layer.0", "vit.encoder.layer.1"):
        h = file.norm(f"{block}.layernorm_before", x)
        h = attention(*(file.linear(f"{block}.attention.attention.{r}", h, 8) for r in ("query", "key", "value")))
        x = x + file.linear(f"{block}.attention.output.dense", h, 8)
        h = gelu(file.linear(f"{block}.intermediate.dense", file.norm(f"{block}.layernorm_after", x), 32))
        x = x + file.linear(f"{block}.output.dense", h, 8)
    return file.linear("classifier", file.norm("vit.layernorm", x)[:, 0], 3)


def llama(file):
    def linear(name, x, outputs):
        return x @ file.tensor(f"{name}.weight", outputs, x.shape[-1]).T

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * file.tensor(f"{name}.weight", 8)

    def turned(x):
        return (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.arange(4)[:, None, None] * np.array([1, 1 / 3]))

    x = np.float64(file.tensor("model.embed_tokens.weight", 7, 8)[TOKENS])
    for block in ("model.layers.0", "model.layers.1"):
        h = norm(f"{block}.input_layernorm", x)
        q, k, v = (
            linear(f"{block}.self_attn.{r}_proj", h, n).reshape(2, 4, -1, 4)
            for r, n in zip("qkv", (16, 8, 8), strict=True)
        )
        scores = np.einsum("bqhd,bkhd->bhqk", turned(q), turned(k.repeat(2, 2)).conj()).real / 2
        h = np.einsum("bhqk,bkhd->bqhd", softmax(np.where(np.tri(4), scores, -np.inf), -1), v.repeat(2, 2))
        x = x + linear(f"{block}.self_attn.o_proj", h.reshape(2, 4, 16), 8)
        gate, up = (
            linear(f"{block}.mlp.{r}_proj", norm(f"{block}.post_attention_layernorm", x), 32) for r in ("gate", "up")
        )
        x = x + linear(f"{block}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up, 8)
    return linear("lm_head", norm("model.norm", x), 7)


def loaded(folder, file, config):
    save_file(dict(file), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return jb.models.from_pretrained(folder)


@pytest.mark.parametrize(
    ("forward", "config", "x"),
    [
        (gpt2, GPT2, TOKENS),
        (llama, LLAMA, TOKENS),
        (distilbert, BERT, {"input_ids": TOKENS, "attention_mask": MASK}),
        (vit, VIT, IMAGES),
    ],
)
def test_the_loaded_model_is_the_saved_one(tmp_path, monkeypatch, forward, config, x):
    logits = forward(file := File())
    model, params = loaded(tmp_path, file, config)
    net = jb.trace(model, params, x)
    # So that the backward pass computes attention again, as it does on long sequences.
    monkeypatch.setattr("jaxbounds.network._walk._MOST_KEPT", 100)
    sample = jb.observe(net, params, x, logits.argmax(-1), gains=True).check()
    assert_allclose(sample.margins, np.diff(np.sort(logits))[..., -1], atol=1e-4)
    assert np.isfinite(jb.extend.measured_gains(sample).gradients).all()
    with pytest.raises(ValueError, match="has no place for"):
        loaded(tmp_path, file, config | dict.fromkeys({"n_layer", "n_layers", "num_hidden_layers"} & config.keys(), 1))


def test_gpt2s_scales_and_heads_however_they_are_saved(tmp_path):
    logits = gpt2(file := File(), scales=(2, 1))
    config = GPT2 | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    table = file["transformer.wte.weight"]
    only_head = {name.replace("transformer.wte", "lm_head"): tensor for name, tensor in file.items()}
    for tensors, tied, factor in [(only_head, True, 1), (file | {"lm_head.weight": 3 * table}, False, 3)]:
        model, params = loaded(tmp_path, tensors, config | {"tie_word_embeddings": tied})
        with lenient():
            assert_allclose(jax.jit(model.apply)(params, TOKENS), factor * logits, atol=1e-4)


def test_vits_newer_names(tmp_path):
    vit(file := File())
    expected = loaded(tmp_path, file, VIT)[1]
    changes = {
        "encoder.layer": "layers",
        r"attention\.(q|k|v)[a-z]+\.": r"\1_proj.",
        "attention.output.dense": "attention.o_proj",
    }
    for old, new in (changes | {"intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}).items():
        file = {re.sub(old, new, name): tensor for name, tensor in file.items()}
    jax.tree.map(np.testing.assert_array_equal, loaded(tmp_path, file, VIT)[1], expected)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "mamba"}, "model_type='mamba'"),
        (GPT2 | {"activation_function": "mish"}, "activation_function='mish'"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling.rope_type='yarn'"),
        (BERT | {"architectures": ["DistilBertForMaskedLM"]}, "DistilBertForMaskedLM"),
        (VIT | {"qkv_bias": False}, "qkv_bias"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, config, name):
    with pytest.raises(ValueError, match=name):
        loaded(tmp_path, {"w": np.ones(1)}, config)
