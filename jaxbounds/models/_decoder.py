"""A language model with the settings of GPT-2 and of the Llama family. Its modules have their names in PyTorch."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

_TANH_GELU = functools.partial(nn.gelu, approximate=True)
ACTIVATIONS = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
}


class Decoder(nn.Module):
    """From tokens, [n, T], and an optional `attention_mask` that is 0 on padding, to the logits of each next token.

    Attributes:
        frequencies: Those of the rotary positions, for a Llama. None makes GPT-2, with a table of positions, layer
            norm, one matrix for queries, keys and values, and no gate.
        key_heads: The heads of the keys and values, which groups of queries share.
        score_scales: For each block, the factor on attention's scores.
    """

    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    length: int
    score_scales: tuple[float, ...]
    frequencies: tuple[float, ...] | None
    activation: str
    epsilon: float
    tied: bool
    attention_bias: bool = True
    mlp_bias: bool = True

    @nn.compact
    def __call__(self, input_ids: jax.Array, attention_mask: jax.Array | None = None) -> jax.Array:
        is_gpt2, count = self.frequencies is None, input_ids.shape[1]
        if count > self.length:
            raise ValueError(f"this model takes at most {self.length} tokens, not {count}")
        table = nn.Embed(self.vocabulary, self.width, name="tokens")
        x = table(input_ids)
        mask: Any = np.tri(count, dtype=bool)[None, None, None]
        if is_gpt2:
            x += self.param("positions", nn.initializers.normal(0.02), (self.length, self.width))[None, :count]
        if attention_mask is not None:
            mask = (attention_mask != 0)[:, None, None, None] & mask
        norms = ("ln_1", "ln_2") if is_gpt2 else ("input_layernorm", "post_attention_layernorm")
        for index, scale in enumerate(self.score_scales):
            x += self._attention(self._norm(x, f"block_{index}.{norms[0]}"), mask, scale, f"block_{index}")
            x += self._mlp(self._norm(x, f"block_{index}.{norms[1]}"), f"block_{index}.mlp")
        x = self._norm(x, "norm")
        return table.attend(x) if self.tied else nn.Dense(self.vocabulary, use_bias=False, name="lm_head")(x)

    @nn.nowrap
    def _norm(self, x: jax.Array, name: str) -> jax.Array:
        if self.frequencies is None:
            return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)(x)
        return nn.RMSNorm(self.epsilon, name=name)(x)

    @nn.nowrap
    def _attention(self, x: jax.Array, mask: jax.Array, scale: float, block: str) -> jax.Array:
        def dense(x: jax.Array, outputs: int, name: str) -> jax.Array:
            return nn.Dense(outputs, self.attention_bias, name=f"{block}.{name}")(x)

        if self.frequencies is None:
            parts = jnp.split(dense(x, 3 * self.width, "attn.c_attn"), 3, -1)
        else:
            heads = {"q": self.heads, "k": self.key_heads, "v": self.key_heads}
            parts = [dense(x, count * self.head_size, f"self_attn.{role}_proj") for role, count in heads.items()]
        queries, keys, values = (part.reshape(*x.shape[:2], self.key_heads, -1, self.head_size) for part in parts)
        scores = jnp.einsum("nqhgd,nkhd->nhgqk", self._rotated(queries), self._rotated(keys)[:, :, :, 0]) * scale
        weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min))
        mixed = jnp.einsum("nhgqk,nkhd->nqhgd", weights, values[:, :, :, 0]).reshape(*x.shape[:2], -1)
        return dense(mixed, self.width, "attn.c_proj" if self.frequencies is None else "self_attn.o_proj")

    @nn.nowrap
    def _rotated(self, x: jax.Array) -> jax.Array:
        if self.frequencies is None:
            return x
        # In float32, as the model was trained.
        angles = np.outer(np.arange(x.shape[1], dtype=np.float32), np.array(self.frequencies, np.float32))
        cos, sin = (jnp.asarray(part(angles)[None, :, None, None], x.dtype) for part in (np.cos, np.sin))
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    @nn.nowrap
    def _mlp(self, x: jax.Array, name: str) -> jax.Array:
        def dense(x: jax.Array, outputs: int, role: str) -> jax.Array:
            return nn.Dense(outputs, self.mlp_bias, name=f"{name}.{role}")(x)

        activation: Any = ACTIVATIONS[self.activation]
        if self.frequencies is None:
            return dense(activation(dense(x, self.mlp_width, "c_fc")), self.width, "c_proj")
        gated = activation(dense(x, self.mlp_width, "gate_proj")) * dense(x, self.mlp_width, "up_proj")
        return dense(gated, self.width, "down_proj")
