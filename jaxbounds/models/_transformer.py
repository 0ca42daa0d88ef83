"""One transformer for text and images, and the settings that make it GPT-2, DistilBERT or ViT."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp


class Transformer(nn.Module):
    """A transformer that predicts each next token, or classifies a text or an image.

    It takes tokens, [n, T], with an optional `attention_mask` of the same shape that is 0 on padding. With `patch`
    it takes images, [n, height, width, channels]. A classifier reads the first position.

    Attributes:
        width: The size of each position's vector.
        depth: The number of blocks.
        heads: The number of attention heads.
        num_classes: The number of logits. None makes a language model, whose head is its embedding table and whose
            positions see only earlier ones. Its logits at position t are for the token at t + 1.
        vocabulary: The number of different tokens.
        length: The most tokens in a sequence.
        patch: For images, the side of the squares that become positions.
        mlp_ratio: The MLP's hidden units, as a multiple of `width`.
        norm_first: Normalize each branch's input, as GPT-2 and ViT do, and not each sum, as BERT does.
        hidden_head: Put a ReLU layer before the classifier, as DistilBERT does.
        approximate_gelu: Use the tanh form of GELU.
        epsilon: That of the layer norms.
        dropout: The rate on each branch's output, with `train=True`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxbounds as jb
        >>> model, tokens = jb.models.Transformer(8, 1, 2, vocabulary=20), jnp.zeros((1, 5), jnp.int32)
        >>> jb.trace(model, jax.eval_shape(model.init, jax.random.key(0), tokens), tokens).output_shape
        (5, 20)
    """

    width: int
    depth: int
    heads: int
    num_classes: int | None = None
    vocabulary: int = 256
    length: int = 128
    patch: int | None = None
    mlp_ratio: float = 4
    norm_first: bool = True
    hidden_head: bool = False
    approximate_gelu: bool = False
    epsilon: float = 1e-5
    dropout: float = 0.0

    @nn.compact
    def __call__(self, input_ids: jax.Array, attention_mask: jax.Array | None = None, train: bool = False) -> jax.Array:
        table = nn.Embed(self.vocabulary, self.width, name="tokens")
        x = self._patches(input_ids, self.patch) if self.patch else table(input_ids)
        length = x.shape[1] if self.patch else self.length
        if x.shape[1] > length or (self.patch and self.num_classes is None):
            raise ValueError(f"a Transformer takes at most {length} tokens, and needs num_classes for images")
        x += self.param("positions", nn.initializers.normal(0.02), (length, self.width))[None, : x.shape[1]]
        mask = None if attention_mask is None else (attention_mask != 0)[:, None, None]
        if self.num_classes is None:
            earlier = jnp.tri(x.shape[1], dtype=bool)[None, None]
            mask = earlier if mask is None else mask & earlier
        norm = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="norm")
        x = x if self.norm_first else norm(x)
        for index in range(self.depth):
            x = self._block(x, mask, f"block_{index}", train)
        x = x if self.num_classes is None else x[:, 0]
        x = norm(x) if self.norm_first else x
        if self.hidden_head:
            x = nn.relu(nn.Dense(self.width, name="hidden_head")(x))
        return table.attend(x) if self.num_classes is None else nn.Dense(self.num_classes, name="head")(x)

    def _patches(self, images: jax.Array, side: int) -> jax.Array:
        x = nn.Conv(self.width, (side, side), side, "VALID", name="patches")(images).reshape(
            len(images), -1, self.width
        )
        first = self.param("class_token", nn.initializers.normal(0.02), (1, 1, self.width))
        return jnp.concatenate([jnp.broadcast_to(first, (len(x), 1, self.width)), x], 1)

    def _block(self, x: jax.Array, mask: jax.Array | None, name: str, train: bool) -> jax.Array:
        def attend(h: jax.Array) -> jax.Array:
            return nn.MultiHeadDotProductAttention(self.heads, name=f"{name}.attention")(h, mask=mask)

        def mlp(h: jax.Array) -> jax.Array:
            h = nn.gelu(nn.Dense(round(self.mlp_ratio * self.width), name=f"{name}.mlp_in")(h), self.approximate_gelu)
            return nn.Dense(self.width, name=f"{name}.mlp_out")(h)

        for number, branch in enumerate((attend, mlp), 1):
            norm = nn.LayerNorm(self.epsilon, use_fast_variance=False, name=f"{name}.norm_{number}")
            drop = nn.Dropout(self.dropout, deterministic=not train)
            x = x + drop(branch(norm(x))) if self.norm_first else norm(x + drop(branch(x)))
        return x


GPT2 = functools.partial(
    Transformer, width=768, depth=12, heads=12, vocabulary=50257, length=1024, approximate_gelu=True
)
GPT2.__doc__ = "GPT-2's smallest size, as a `Transformer`. With `depth=6` it is distilgpt2."

DistilBERT = functools.partial(
    Transformer,
    width=768,
    depth=6,
    heads=12,
    num_classes=2,
    vocabulary=30522,
    length=512,
    norm_first=False,
    hidden_head=True,
    epsilon=1e-12,
)
DistilBERT.__doc__ = "DistilBERT for classifying texts, as a `Transformer`."

ViT = functools.partial(Transformer, width=768, depth=12, heads=12, num_classes=1000, patch=16, epsilon=1e-12)
ViT.__doc__ = "ViT-B/16, as a `Transformer`."
