"""Small models, written as their users would write them, for every test that needs a variety of architectures.

`build(name)` gives a `Case`. BOUNDED names the models that have a Lipschitz bound, and UNBOUNDED maps the others to a
pattern for the operation that a refusal should name. Every leaf is random, biases and batch statistics too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxbounds import models
from tests.nets import lenient

# Few distinct shapes, since compiling is what the tests spend their time on.
BATCH, CLASSES = 7, 3
VECTOR, SEQUENCE, IMAGE, CHANNELS_FIRST, VOLUME = (4,), (5, 4), (6, 6, 2), (2, 6, 6), (3, 4, 3, 2)


@dataclasses.dataclass(frozen=True)
class Case:
    model: Any
    params: Any
    x: np.ndarray
    run: Callable  # x -> what the model itself returns, with no jaxbounds involved
    call_kwargs: dict | None = None
    log_softmax: bool = False  # the model ends in one
    tolerance: float = 1e-4


_BUILDERS: dict[str, Callable[[], Case]] = {}


@functools.cache
def build(name):
    with lenient():
        case = _BUILDERS[name]()
    return dataclasses.replace(case, run=lenient()(case.run))


def _inputs(shape):
    return np.random.default_rng(1).normal(size=(BATCH, *shape)).astype(np.float32)


def _randomize(tree):
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        if not hasattr(leaf, "dtype") or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        if "'var'" in jax.tree_util.keystr(path):
            return jnp.asarray(rng.uniform(0.2, 2.0, leaf.shape).astype(leaf.dtype))
        return jnp.asarray(rng.normal(0, 0.5 if len(leaf.shape) > 1 else 1.0, leaf.shape).astype(leaf.dtype))

    return jax.tree_util.tree_map_with_path(draw, tree)


def random_variables(module, x, **kwargs):
    """Unlike `module.init`, it compiles nothing."""
    with lenient():
        return _randomize(jax.eval_shape(lambda: module.init(jax.random.key(0), x, **kwargs)))


def _flat(x):
    return x.reshape(x.shape[0], -1)


# ---- linen


class _Compact(nn.Module):
    body: Callable

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def _linen(name, shape, model, *, bare=False, **options):
    """Register a linen module, or a function to be used as the body of a compact one."""
    module = model if isinstance(model, nn.Module) else _Compact(model)
    kwargs = options.get("call_kwargs", {})

    def builder():
        x = _inputs(shape)
        variables = random_variables(module, x, **kwargs)
        params = variables["params"] if bare else variables
        return Case(module, params, x, lambda x: module.apply(variables, x, **kwargs), **options)

    _BUILDERS[f"linen_{name}"] = builder


def _head(x):
    return nn.Dense(CLASSES)(_flat(x))


def _conv(x, size=(3, 3), features=2, **options):
    return nn.Conv(features, size, **options)(x)


def _norm(x, **options):
    return nn.BatchNorm(use_running_average=True, **options)(x)


def _chain(*activations):
    return lambda x: _head(functools.reduce(lambda h, activation: activation(nn.Dense(4)(h)), activations, x))


def _tied(x):
    layer = nn.Dense(4)
    return _head(layer(nn.relu(layer(nn.relu(layer(x))))))


def _dense_block(x):
    x = jnp.concatenate([x, nn.relu(nn.Dense(4)(x))], axis=-1)
    return _head(jnp.concatenate([x, nn.tanh(nn.Dense(4)(x))], axis=-1))


def _norm_beside_skip(x):
    h = _conv(x)  # read twice, so the batch norm cannot be folded into it
    return _head(nn.relu(_norm(h)) + h)


def _squeeze_excite(x):
    x = nn.relu(_conv(x))
    return _head(x * nn.sigmoid(nn.Dense(2)(x.mean(axis=(1, 2), keepdims=True))))


def _transformer(x):
    x = x + nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
    x = x + nn.Dense(4)(nn.gelu(nn.Dense(4)(nn.LayerNorm()(x))))
    return _head(x.mean(axis=1))


class _ScanStep(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.relu(nn.Dense(4)(x)), None


def _scan(step=_ScanStep, **options):
    options = options or {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    return lambda x: _head(nn.scan(step, length=3, **options)()(x, None)[0])


class _NeedsFlag(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
        return _head(nn.Dropout(0.5, deterministic=not train)(nn.relu(x)))


class _LayerScale(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + self.param("position", nn.initializers.zeros, SEQUENCE)
        return _head(x + self.param("gamma", nn.initializers.ones, (4,)) * nn.Dense(4)(nn.gelu(nn.Dense(4)(x))))


_linen("mlp", IMAGE, models.MLP((4, 4), CLASSES, dropout_rate=0.5))
_linen("mlp_bare_params", VECTOR, models.MLP((4,), CLASSES, use_bias=False), bare=True)
_linen("twelve_layers", VECTOR, models.MLP((4,) * 11, CLASSES, activation=nn.elu))
_linen("single_logit", VECTOR, lambda x: nn.Dense(1)(nn.relu(nn.Dense(4)(x)))[:, 0])
_linen("log_softmax", VECTOR, lambda x: nn.log_softmax(_chain(nn.relu)(x)), log_softmax=True)
_linen("no_log_softmax", VECTOR, _chain(nn.relu))
_linen("smooth_activations", VECTOR, _chain(nn.tanh, nn.sigmoid, nn.softplus, nn.gelu, nn.silu, jax.nn.mish))
_linen("kinked_activations", VECTOR, _chain(nn.leaky_relu, nn.elu, nn.selu, nn.celu, nn.relu6, nn.hard_tanh))
_linen("standardized_input", IMAGE, lambda x: _head(nn.relu(_conv((x - jnp.array([0.4, 0.5])) / jnp.array([0.2, 3])))))
_linen("call_kwargs", VECTOR, _NeedsFlag(), call_kwargs={"train": False})
_linen("conv1d_causal", SEQUENCE, lambda x: _head(nn.relu(_conv(x, (2,), padding="CAUSAL", kernel_dilation=2))))
_linen("conv3d", VOLUME, lambda x: _head(nn.relu(_conv(x, (2, 3, 2), strides=(1, 2, 1)))))
_linen("conv_valid_strided", IMAGE, lambda x: _head(nn.relu(_conv(x, strides=2, padding="VALID"))))
_linen("conv_uneven_padding", IMAGE, lambda x: _head(_conv(x, (2, 3), padding=((0, 2), (1, 0)), kernel_dilation=2)))
_linen("conv_circular", IMAGE, lambda x: _head(nn.relu(_conv(x, padding="CIRCULAR"))))
_linen("conv_reflect", IMAGE, lambda x: _head(nn.relu(_conv(x, padding="REFLECT"))))
_linen("conv_separable", IMAGE, lambda x: _head(_conv(nn.relu(_conv(x, feature_group_count=2)), (1, 1))))
_linen("conv_transposed", IMAGE, lambda x: _head(nn.relu(nn.ConvTranspose(2, (3, 3), strides=(2, 2))(x))))
_linen("conv_masked", IMAGE, lambda x: _head(_conv(x, mask=np.tril(np.ones((3, 3, 2, 2), np.float32)))))
_linen("average_pool", IMAGE, lambda x: _head(nn.avg_pool(nn.relu(_conv(x)), (2, 2), strides=(2, 2))))
_linen("global_max_pool", IMAGE, lambda x: _head(_conv(x).max(axis=(1, 2))))
_linen("all_convolutional", IMAGE, lambda x: _conv(nn.relu(_conv(x)), (1, 1), CLASSES).mean(axis=(1, 2)))
_linen("alexnet", IMAGE, models.SmallAlexNet((2,), (4,), CLASSES))
_linen("resnet", IMAGE, models.ResNet((1, 1), CLASSES, width=2, small_images=True))
_linen("resnet_bottleneck", IMAGE, models.ResNet((1,), CLASSES, width=2, bottleneck=True))
_linen("preactivation", IMAGE, lambda x: _head(x + _conv(nn.relu(_norm(x)))))
_linen("norm_after_activation", VECTOR, lambda x: _head(_norm(nn.relu(nn.Dense(4)(x)), use_scale=False)))
_linen("norm_beside_skip", IMAGE, _norm_beside_skip)
_linen("norm_over_positions", SEQUENCE, lambda x: _head(nn.relu(_norm(nn.Dense(4)(x), axis=1))))
_linen("dense_block", VECTOR, _dense_block)
_linen("mixer", SEQUENCE, lambda x: _head(nn.Dense(4)(x + nn.Dense(5)(x.swapaxes(1, 2)).swapaxes(1, 2)).mean(1)))
_linen("dense_general", SEQUENCE, lambda x: nn.DenseGeneral(CLASSES, axis=(1, 3))(nn.DenseGeneral((1, 2))(x))[:, 0])
_linen("layer_scale", SEQUENCE, _LayerScale())
_linen("tied", VECTOR, _tied)
_linen("weight_norm", VECTOR, lambda x: _head(nn.relu(nn.WeightNorm(nn.Dense(4))(x))))
_linen("scan", VECTOR, _scan())
_linen("scan_shared", VECTOR, _scan(variable_broadcast="params", split_rngs={"params": False}))
_linen("scan_remat", VECTOR, _scan(nn.remat(_ScanStep)))
_linen("remat", VECTOR, nn.remat(models.MLP)((4,), CLASSES))
_linen("bfloat16", VECTOR, lambda x: _head(nn.relu(nn.Dense(4, dtype=jnp.bfloat16)(x))), tolerance=3e-2)
_linen(
    "float16_weights",
    IMAGE,
    lambda x: _head(nn.gelu(_conv(x, dtype=jnp.float16, param_dtype=jnp.float16))),
    tolerance=1e-2,
)
_linen("layer_norm", VECTOR, lambda x: _head(nn.relu(nn.LayerNorm()(nn.Dense(4)(x)))))
_linen("group_norm", IMAGE, lambda x: _head(nn.GroupNorm(num_groups=1)(_conv(x))))
_linen("squeeze_excite", IMAGE, _squeeze_excite)
_linen("transformer", SEQUENCE, _transformer)


# ---- NNX


def _nnx(name, shape, make, *, part=...):
    def builder():
        model = make(nnx.Rngs(0))
        nnx.update(model, _randomize(nnx.state(model)))
        model.eval()
        graph, state = nnx.split(model)

        def run(x):
            # NNX's own transforms refuse variables that were made outside the enclosing jit.
            return nnx.merge(graph, jax.tree.map(jnp.asarray, state))(x)

        return Case(model, nnx.state(model, part), _inputs(shape), run)

    _BUILDERS[f"nnx_{name}"] = builder


def _nnx_mlp(rngs, *middle):
    return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), *middle, nnx.relu, nnx.Linear(4, CLASSES, rngs=rngs))


def _nnx_tied(rngs):
    layer = nnx.Linear(4, 4, rngs=rngs)
    return nnx.Sequential(layer, nnx.tanh, layer, nnx.Linear(4, CLASSES, rngs=rngs))


def _nnx_lora(rngs):
    return _nnx_mlp(rngs, nnx.relu, nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs))


class _NnxResidual(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(2, 2, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.head = nnx.Linear(18, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(x + self.norm(self.conv(x)))
        return self.head(_flat(nnx.max_pool(x, (2, 2), strides=(2, 2))))


class _NnxScan(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        self.head = nnx.Linear(4, CLASSES, rngs=rngs)

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def step(h, layer):
            return nnx.gelu(layer(h))

        return nnx.remat(lambda head, h: head(h))(self.head, step(x, self.layers))


class _NnxAttention(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.head = nnx.Linear(4, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head((x + self.attention(x))[:, 0])


_nnx("mlp", VECTOR, _nnx_mlp)
_nnx("norm_dropout", VECTOR, lambda rngs: _nnx_mlp(rngs, nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))
_nnx("residual", IMAGE, _NnxResidual)
_nnx("tied", VECTOR, _nnx_tied)
_nnx("lora", VECTOR, _nnx_lora)
_nnx("lora_frozen_base", VECTOR, _nnx_lora, part=nnx.LoRAParam)
_nnx("scan_remat", VECTOR, _NnxScan)
_nnx("attention", SEQUENCE, _NnxAttention)


# ---- Equinox: one example at a time, channels first


def _equinox(name, shape, make, *, arrays_only=False):
    def builder():
        model = eqx.nn.inference_mode(_randomize(eqx.filter_eval_shape(make, jax.random.key(0))))
        params = eqx.filter(model, eqx.is_array) if arrays_only else model
        return Case(model, params, _inputs(shape), jax.vmap(model))

    _BUILDERS[f"equinox_{name}"] = builder


def _equinox_stack(*layers):
    return eqx.nn.Sequential([layer if isinstance(layer, eqx.Module) else eqx.nn.Lambda(layer) for layer in layers])


def _equinox_cnn(key):
    conv, head = eqx.nn.Conv2d(2, 2, 3, padding=1, key=key), eqx.nn.Linear(18, CLASSES, key=key)
    return _equinox_stack(conv, jax.nn.relu, eqx.nn.MaxPool2d(2, 2), jnp.ravel, eqx.nn.Dropout(0.5), head)


def _equinox_circular(key):
    conv = eqx.nn.Conv2d(2, 2, 3, padding=1, padding_mode="CIRCULAR", key=key)
    return _equinox_stack(conv, jnp.tanh, eqx.nn.AvgPool2d(2, 2), jnp.ravel, eqx.nn.Linear(18, CLASSES, key=key))


class _EquinoxSequence(eqx.Module):
    tokens: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self, key):
        self.tokens, self.head = eqx.nn.Linear(4, 4, key=key), eqx.nn.Linear(4, CLASSES, key=key)

    def __call__(self, x):
        return self.head(jnp.mean(x + jax.nn.silu(jax.vmap(self.tokens)(x)), axis=0))


_equinox("mlp", VECTOR, lambda key: eqx.nn.MLP(4, CLASSES, 4, 2, key=key))
_equinox("scalar", VECTOR, lambda key: eqx.nn.MLP(4, "scalar", 4, 1, jax.nn.gelu, key=key), arrays_only=True)
_equinox("cnn", CHANNELS_FIRST, _equinox_cnn)
_equinox("circular", CHANNELS_FIRST, _equinox_circular, arrays_only=True)
_equinox("sequence", SEQUENCE, _EquinoxSequence)


# ---- Plain functions

_SHAPES = {"w": (4, 4), "v": (4, CLASSES), "b": (4,), "down": (4, 2), "up": (2, 4), "stack": (3, 4, 4)}
_SHAPES |= {"kernel": (CLASSES, 2, 3, 3), "one": (1, 1), "readout": (4,)}


def _function(name, shape, leaves, function):
    def builder():
        params = _randomize({leaf: jax.ShapeDtypeStruct(_SHAPES[leaf], jnp.float32) for leaf in leaves.split()})
        return Case(function, params, _inputs(shape), functools.partial(function, params))

    _BUILDERS[f"function_{name}"] = builder


def _lax_scan(p, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, p["stack"], reverse=True)[0] @ p["v"]


def _recurrent(p, x):
    def step(h, token):
        return jnp.tanh(h @ p["w"] + token + p["b"]), None

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[0] @ p["v"]


def _per_example(p, x):
    return jax.vmap(lambda one: p["v"].T @ jnp.maximum(p["w"] @ one + p["b"], 0))(x)


_function("ntk_scaled", VECTOR, "w readout", lambda p, x: (jax.nn.softplus(x @ p["w"]) / jnp.sqrt(4)) @ p["readout"])
_function("examples_in_columns", VECTOR, "w v", lambda p, x: (p["v"].T @ jax.nn.relu(p["w"] @ x.T)).T)
_function("per_example", VECTOR, "w b v", _per_example)
_function("einsum", SEQUENCE, "w v", lambda p, x: jnp.einsum("ntd,ed->net", x, p["w"]).sum(-1) @ p["v"])
_function("tied_transpose", VECTOR, "w", lambda p, x: jax.nn.relu(x @ p["w"]) @ p["w"].T)
_function("merged_lora", VECTOR, "w down up v", lambda p, x: jnp.tanh(x @ (p["w"] + 2 * p["down"] @ p["up"])) @ p["v"])
_function("frozen_features", VECTOR, "v", lambda p, x: jax.nn.relu(x @ np.tri(4, dtype=np.float32)) @ p["v"])
_function("jit_checkpoint", VECTOR, "w b v", jax.jit(jax.checkpoint(_per_example)))
_function("reversed_scan", VECTOR, "stack v", _lax_scan)
_function("recurrent", SEQUENCE, "w b v", _recurrent)
_function("channels_first", CHANNELS_FIRST, "kernel", lambda p, x: lax.conv(x, p["kernel"], (1, 2), "SAME").sum((2, 3)))
_function("slice_pad", SEQUENCE, "w", lambda p, x: jnp.pad(x[:, ::2, 1:3], ((0, 0), (0, 1), (1, 1)))[:, 1] @ p["w"])
_function("split", VECTOR, "w up", lambda p, x: jnp.subtract(*jnp.split(jnp.tanh(x @ p["w"]), 2, axis=1)) @ p["up"])
_function("square", VECTOR, "w v", lambda p, x: (x @ p["w"]) ** 2 @ p["v"])
_function("step", VECTOR, "w v", lambda p, x: jnp.where(x @ p["w"] > 1, x @ p["w"], 0) @ p["v"])


# ---- Probes. A deep model's bound is so slack that a gain which is too low would hide in it. These have one operation
# and one scalar weight, so the bound has no room.


def _probe(name, shape, operation):
    _function(f"probe_{name}", shape, "one", lambda p, x: _flat(_flat(operation(x))[..., None] @ p["one"]))


_probe("overlapping_max_pool", IMAGE, lambda x: nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME"))
_probe("average_pool", IMAGE, lambda x: nn.avg_pool(x, (3, 3), strides=(2, 2), padding="SAME"))
_probe("average_pool_no_padding", IMAGE, lambda x: nn.avg_pool(x, (2, 2), padding="SAME", count_include_pad=False))
_probe("sum", SEQUENCE, lambda x: x.sum(axis=1))
_probe("edge_pad", SEQUENCE, lambda x: jnp.pad(x, ((0, 0), (2, 1), (0, 0)), mode="edge"))
_probe("wrap_pad", SEQUENCE, lambda x: jnp.pad(x, ((0, 0), (1, 1), (1, 1)), mode="wrap"))
_probe("repeat", VECTOR, lambda x: jnp.repeat(x, 3, axis=1))
_probe("gather", VECTOR, lambda x: x[:, np.array([0, 2, 2, 3])])
_probe("roll_flip", VECTOR, lambda x: x + jnp.roll(x, 1, axis=1) + x[:, ::-1])
_probe("broadcast_sum", SEQUENCE, lambda x: x + x.mean(axis=1, keepdims=True))
_probe("concatenation", VECTOR, lambda x: jnp.concatenate([x, -2 * x, jax.nn.relu(x)], axis=1))
_probe("gelu", VECTOR, lambda x: jax.nn.gelu(x, approximate=False))
_probe("silu", VECTOR, lambda x: x * jax.nn.sigmoid(x))
_probe("selu", VECTOR, jax.nn.selu)
_probe("hard_swish", VECTOR, jax.nn.hard_swish)
_probe("steep_elu", VECTOR, lambda x: jax.nn.elu(x, alpha=2.5))
_probe("steep_leaky_relu", VECTOR, lambda x: jax.nn.leaky_relu(x, negative_slope=-3.0))

UNBOUNDED = {
    "linen_layer_norm": "norm|square|mul|sqrt",
    "linen_group_norm": "norm|square|mul|sqrt",
    "linen_squeeze_excite": "mul|product",
    "linen_transformer": "norm|square|mul|sqrt|attention",
    "nnx_attention": "attention|dot_general|product|softmax",
    "function_square": "pow|square",
    "function_step": "select|where|gt",
}
NAMES = list(_BUILDERS)
BOUNDED = [name for name in NAMES if name not in UNBOUNDED]
PROBES = [name for name in NAMES if "_probe_" in name]
