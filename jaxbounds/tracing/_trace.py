"""`trace`: a model's structure, read once."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, UnsupportedError, listed, path_name, without_mesh
from jaxbounds.network import (
    Graph,
    Inputs,
    Layout,
    Net,
    Opaque,
    Original,
    Value,
    input_tree,
    named_inputs,
    steps_behind,
)
from jaxbounds.tracing._activations import Form, declared_form
from jaxbounds.tracing._assemble import assemble
from jaxbounds.tracing._batch import require_independent_examples, telltale_batch_size
from jaxbounds.tracing._casts import is_narrow
from jaxbounds.tracing._constants import readers_of
from jaxbounds.tracing._digest import digest, function_digest
from jaxbounds.tracing._experts import split_experts
from jaxbounds.tracing._libraries import adapt
from jaxbounds.tracing._masks import masks_of, may_mask
from jaxbounds.tracing._models import FAILED, INFERENCE_ADVICE, Model, Program, traced_dtype
from jaxbounds.tracing._patterns import fuse_activations, gather_normalizations, without_softmax
from jaxbounds.tracing._sizes import fixed_numbers, require_any_batch_size
from jaxbounds.tracing._translate import translate


def trace(
    model: Any,
    params: Params,
    x: Any,
    *,
    call_kwargs: Mapping[str, Any] | None = None,
    activations: Mapping[Callable[..., Any], float] | None = None,
    proved_norms: bool = True,
    trust_labels: bool = False,
) -> Net:
    """Reads a model's structure: its layers in execution order, and all that lies between them.

    jaxbounds uses the matrix that a layer really applies, so batch norm at inference, weight norm, merged LoRA and
    tied weights need nothing from you. An operation with no known Lipschitz constant is kept, and only the functions
    that need a gain through it refuse. Later calls find each array by its path in the tree, so parameters restored from
    a file serve as well as the original ones.

    A fixed factor right after a layer is part of it. The scale of attention's scores is not, so a query layer has the
    norm of its stored kernel in every library. A convolution may have any axis order, and a zero or circular pad before
    it. A learned shift by itself, such as a table of positions, is a bias in no layer. An embedding is a dense layer on
    one-hot vectors. A stack of experts is a dense layer for each, with no gain through the choice. Dropout at inference
    and remat leave nothing.

    | Between the layers | Gain in ℓ₂ |
    |---|---|
    | sorting, as in GroupSort; a fixed mask; a shift | 1 |
    | a fixed scale, such as `x / 255` | the largest factor |
    | max pooling, maxout | √(most windows that share an input) |
    | average and sum pooling | the operator norm |
    | reshape, transpose, slice, pad, fixed indexing | √(most copies of one entry) |
    | sum of branches; concatenation | the sum of their gains; their root sum of squares |
    | relu, relu6, clip, tanh, hard tanh, softplus, squareplus, sparse plus, log sigmoid, soft sign, celu | 1 |
    | abs, sin, cos, arctan | 1 |
    | leaky relu, elu (selu is a scaled elu) | max(1, abs(α)) |
    | sigmoid; hard sigmoid | 1/4; 1/6 |
    | gelu; silu; mish; hard silu; erf | 1.13; 1.10; 1.09; 1.5; 2/√π |

    To find a dependence on the batch, the model's programs are compared at up to five batch sizes. Where they differ in
    more than their shapes, they are run on random weights and inputs.

    Args:
      model: A linen, NNX, Equinox, Haiku or Keras model, or any function `(params, x) -> logits`. It may return a
        record with a field `logits`.
      params: What varies between checkpoints: linen's variables or its `params` alone, all or part of a module's
        arrays, or the function's first argument. Shapes suffice.
      x: A batch of inputs, of any size: an array, or a pytree of arrays such as `(tokens, mask)`. Shapes and dtypes
        suffice. A model that cannot take a tuple or a dict whole is given its members as separate arguments.
      call_kwargs: Options for the model that are the same for all examples, such as `{"train": False}`.
      activations: Elementwise functions of your own, each with a bound on its slope.
      proved_norms: In every bound on this net, the operator norms cover the worst case of rounding at any size, as
        those of `linalg.spectral_norm_upper(proved=True)` do. False gives that proof up, for speed under `jit`.
      trust_labels: Vouches that this model is meant to have labels that equal its input tokens, as an autoencoder is,
        or labels at positions that it masks. Without it, such labels are refused wherever the net is used.

    Returns:
      A `Net`, the first argument of the other functions.

    Raises:
      ValueError: The model fails on `x`, is in training mode, mixes examples, depends on the size of its batch, has
        side effects, ignores `params` or has no layers.

    Examples:
      >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbounds as jb
      >>> model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(3)])
      >>> x = jnp.ones((1, 4))
      >>> jb.trace(model, model.init(jax.random.key(0), x), x).layer_names
      ('layers_0', 'layers_2')
    """
    declared = [declared_form(function, slope) for function, slope in (activations or {}).items()]
    slopes = [function_digest(f, [np.zeros(1, np.float32)], float(slope)) for f, slope in (activations or {}).items()]
    adapted, errors = adapt(model, call_kwargs).flat(params), {}
    for way, batch, spread in _ways_to_pass(x):
        try:
            with without_mesh():
                net = _read(adapted, params, batch, declared, slopes, spread=spread)
        except ValueError as error:
            errors[way] = error
        else:
            _require_shared_options(call_kwargs, batch)
            graph = dataclasses.replace(net._graph, proved_norms=bool(proved_norms), trusts_labels=bool(trust_labels))
            identity = net._digest + " unproved" * (not proved_norms) + " trusting" * bool(trust_labels)
            again = functools.partial(
                trace, model, graph.layout.template, call_kwargs=call_kwargs, activations=activations
            )
            return Net(graph, identity, again)
    # A cause that is known comes before those of the ways in which the model just failed.
    first, *others = sorted(errors.items(), key=lambda item: str(item[1]).startswith(FAILED))
    if details := [f"With x {way}: {error}" for way, error in others if str(error) != str(first[1])]:
        first[1].args = ("\n".join([f"With x {first[0]}: {first[1]}", *details]),)
    raise first[1]


def _ways_to_pass(x: Any) -> list[tuple[str, Any, bool]]:
    """Each reading of `x`: in words, as a tree of arrays, and whether its members are separate arguments."""
    tree = input_tree(x)
    ways = [("as one argument", tree, False)]
    if isinstance(tree, tuple | list | Mapping):
        ways.append(("spread over the model's arguments", tree, True))
    if isinstance(tree, tuple | list) and len({getattr(row, "shape", None) for row in tree}) == 1:
        arrays = jax.tree.leaves(tree)
        stack = jax.ShapeDtypeStruct((len(arrays), *arrays[0].shape), arrays[0].dtype)
        ways.insert(0 if isinstance(tree, list) else 2, ("as the rows of one array", stack, False))
    return ways


def _require_shared_options(options: Mapping[str, Any] | None, x: Any) -> None:
    batches = [array.shape for array in jax.tree.leaves(x)]
    for path, option in jax.tree.leaves_with_path(dict(options or {})):
        shape = tuple(getattr(option, "shape", ()))
        if shape and any(shape[0] in (1, batch[0]) or shape == batch[1 : 1 + len(shape)] for batch in batches):
            raise ValueError(
                f"call_kwargs holds the array '{path_name(path)}' of shape {shape}, which looks like one example's but "
                "would be applied to all. If it differs between examples, make it part of the inputs: x=(x, array). "
                "If it is the same for all, trace a function (params, x) that passes it to the model."
            )


def _read(model: Model, params: Params, x: Any, declared: Sequence[Form], slopes: list[str], *, spread: bool) -> Net:
    arguments, inputs, single = _one_example(model, x, spread)
    _require_fixed_function(single.output, arguments)
    program = functools.cache(functools.partial(model.program, arguments, inputs, spread=spread))
    telltale, pair = program(telltale_batch_size(single.output)), program(2)
    require_independent_examples(telltale.inputs, telltale.output)
    require_any_batch_size(program, single, telltale, arguments, jax.tree.leaves(x)[0].shape[0])

    output_shape = telltale.output.shape[1:]
    untrained = model.untrained | {path for path, moves in zip(arguments, single.moves, strict=False) if not moves}
    about = list(arguments), dict(model.labels), inputs, output_shape, slopes, single.precision, sorted(untrained)
    identity = digest(single.output, [*single.inputs, *arguments.values()], about)
    identity = digest(pair.output, [*pair.inputs, *arguments.values()], identity)
    output, ending = without_softmax(single.output)
    gather_normalizations(output)
    split_experts(output)
    fuse_activations(output, declared)
    builder, last = translate(single.inputs, output, is_array=inputs.is_array)
    graph = assemble(builder, last.node, output, params, arguments, model.labels, untrained)
    if not graph["layout"].used:
        raise ValueError(
            "the model's output does not depend on params. A function must read its weights from its first "
            "argument rather than close over them."
        )
    if not graph["layers"]:
        raise ValueError("the model has no layers: nowhere does it multiply its input by a weight")
    original = Original(_on_used_leaves(pair.run, arguments, graph["layout"]), single.precision, ending)
    # Only a step with no gain can apply a mask.
    has_opaque = any(isinstance(node.operation, Opaque) for node in graph["nodes"])
    masks = masks_of(*program(1)[:2]) if has_opaque and may_mask(output) else None
    return Net(Graph(**graph, output_shape=output_shape, inputs=inputs, original=original, masks=masks), identity)


def _on_used_leaves(run: Callable[..., jax.Array], arguments: Mapping[str, Value], layout: Layout) -> Any:
    def on_used(leaves: Sequence[jax.Array], x: Sequence[jax.Array]) -> jax.Array:
        used = dict(zip(layout.used, leaves, strict=True))
        return run([used[p] if p in used else jnp.zeros(v.shape, v.dtype) for p, v in arguments.items()], x)

    return on_used


def _one_example(model: Model, x: Any, spread: bool) -> tuple[dict[str, Value], Inputs, Program]:
    """Traced in float32, so that one net serves every dtype, unless the model's own types change its weights."""
    arrays = named_inputs(x)
    if empty := [array.shape for array in arrays.values() if 0 in array.shape[1:]]:
        raise ValueError(f"x must be an array of numbers with a leading batch axis, but shape {empty[0]} holds none")

    def attempt(*, widen: bool) -> tuple[dict[str, Value], Inputs, Program]:
        kinds = {path: jax.ShapeDtypeStruct(a.shape[1:], traced_dtype(a, widen=widen)) for path, a in arrays.items()}
        arguments, inputs = model.arguments(widen=widen), Inputs(kinds, jax.tree.structure(x))
        return arguments, inputs, model.program(arguments, inputs, 1, spread=spread)

    if not any(is_narrow(traced_dtype(leaf, widen=False)) for leaf in (*arrays.values(), *model.leaves.values())):
        return attempt(widen=True)
    found = []
    for widen in (True, False):
        try:
            found.append(attempt(widen=widen))
        except ValueError:
            if not widen and not found:
                raise
    wide, own = found[0][2].output, found[-1][2].output
    computes_weights = any(s.name == "round_to" and s.inputs[0].step is not None for s in steps_behind([own]))
    return found[-1] if computes_weights or fixed_numbers(own) != fixed_numbers(wide) else found[0]


def _require_fixed_function(output: Value, arguments: Mapping[str, Value]) -> None:
    if not output.on_input:
        raise ValueError("the model's output does not depend on x; a function must take (params, x), in that order")
    read = readers_of(steps_behind([output]))
    if names := [p for p, v in arguments.items() if v in read and jnp.issubdtype(v.dtype, jnp.complexfloating)]:
        raise UnsupportedError(f"the model has complex weights ({listed(names)}); only real ones are supported")
    if any(step.name.startswith("ragged_dot") for step in steps_behind([output])):
        raise UnsupportedError(
            "the model uses ragged_dot, which sorts the tokens of a whole batch by expert and cannot be read. Trace a "
            "version that picks each token's expert by an index or by gates; it takes the same parameters."
        )
    if empty := [value for value in (*read, output) if value.on_input and 0 in value.shape]:
        named = f" ({empty[0].step.name})" if empty[0].step else ""
        raise ValueError(f"a step of the model{named} gives an empty array of shape {empty[0].shape}; is x too small?")
    for step in steps_behind([output]):
        noisy = step.outputs[0].on_input and any(value.random and not value.on_input for value in step.inputs)
        # A random matrix drawn from a fixed key is just a frozen weight.
        if noisy and step.name not in ("dot_general", "conv_general_dilated"):
            raise ValueError(f"the model adds noise, as dropout does in training mode. {INFERENCE_ADVICE}")
