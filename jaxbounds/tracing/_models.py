"""A model as a function of flat arrays, and its program for a batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds.network import Inputs, Value, compute, constant
from jaxbounds.tracing._casts import widened
from jaxbounds.tracing._flatten import has_derivatives, inline
from jaxbounds.tracing._jaxprs import coarsest_precision, has_explicit_axes, model_jaxpr, require_no_effects, runner

INFERENCE_ADVICE = (
    "Switch the model to inference. Linen: set use_running_average=True on batch norm and deterministic=True on "
    "dropout, for instance through trace(..., call_kwargs={'train': False}). NNX: call model.eval(). "
    "Equinox: use equinox.nn.inference_mode(model). Haiku: pass call_kwargs={'is_training': False}."
)
FAILED = "the model failed on"
_TRAINING_ERRORS = {"ModifyScopeVariableError": "batch norm", "InvalidRngError": "dropout"}


class Program(NamedTuple):
    """A model's program for one batch size.

    Attributes:
      run: The model itself, from an array for each argument and each input.
      precision: The spacing of its coarsest floating-point type.
      moves: For each argument, whether the output has a derivative in it.
    """

    inputs: tuple[Value, ...]
    output: Value
    run: Callable[[Sequence[Any], Sequence[Any]], jax.Array]
    precision: float
    moves: Sequence[bool]


@dataclasses.dataclass(frozen=True)
class Model:
    """A model as a function of named arrays and a batch.

    Attributes:
      function: Of the leaves and the state by name, and of the positional and keyword arguments that hold the batch.
      leaves: The arrays that vary between checkpoints.
      state: The arrays that a module holds besides, which stay as they are.
      labels: What the model itself calls a leaf, where that is not its path.
      untrained: The leaves that the model's framework does not train.
      mesh: That of `jax.set_mesh`, where the model was handed over.
    """

    function: Callable[..., Any]
    leaves: Mapping[str, Any]
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    untrained: frozenset[str] = frozenset()
    mesh: jax.sharding.AbstractMesh = dataclasses.field(default_factory=jax.sharding.get_abstract_mesh)

    def arguments(self, *, widen: bool) -> dict[str, Value]:
        """A program argument for each leaf; `widen` makes half-precision leaves float32."""
        return {
            name: Value(np.shape(leaf), traced_dtype(leaf, widen=widen), leaves=frozenset([name]), learned=True)
            for name, leaf in self.leaves.items()
        }

    @functools.cached_property
    def _state_values(self) -> list[Value]:
        return [constant(array, learned=True) for array in self.state.values()]

    def program(self, arguments: Mapping[str, Value], inputs: Inputs, size: int, *, spread: bool) -> Program:
        """With `spread`, the members of a tuple or a dict of inputs are arguments of their own."""
        batch = tuple(Value((size, *kind.shape), kind.dtype, on_input=True) for kind in inputs.kinds.values())
        names, state = [*arguments, *self.state], self._state_values

        def flat(*arrays: jax.Array) -> list[Any]:
            x = inputs.tree(list(arrays[len(names) :]))
            args, named = spread_arguments(x) if spread else ((x,), {})
            return [_logits_in(self.function(dict(zip(names, arrays, strict=False)), *args, **named))]

        values = [*arguments.values(), *state, *batch]
        try:
            jaxpr = model_jaxpr(flat, values, self.mesh)
        except Exception as error:
            raise ValueError(_explain(error, batch)) from error
        require_no_effects(jaxpr)
        run = _stepwise(jaxpr, values) if has_explicit_axes(jaxpr) else runner(jaxpr)
        return Program(
            batch,
            inline(jaxpr, values, "")[0],
            lambda leaves, x: run(*leaves, *(value.constant for value in state), *x),
            coarsest_precision(jaxpr),
            has_derivatives(jaxpr),
        )


def spread_arguments(x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The members of a dict of inputs as keyword arguments, and those of a tuple as positional ones."""
    return ((), dict(x)) if isinstance(x, Mapping) else (tuple(x), {})


def _stepwise(jaxpr: Any, values: Sequence[Value]) -> Callable[..., jax.Array]:
    """Runs a program whose types name a mesh, without that mesh."""
    outputs = inline(jaxpr, values, "")
    return lambda *arrays: compute(outputs, dict(zip(values, arrays, strict=True)))[0]


def _logits_in(output: Any) -> Any:
    field = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    found = jax.tree.leaves(output if field is None else field)
    if len(found) != 1 or not isinstance(found[0], jax.Array | np.ndarray):
        raise ValueError(
            f"it returned a {type(output).__name__}, not one array of logits or a record with a field `logits`; "
            "pass a function (params, x) -> logits that picks them out"
        )
    return found[0]


def traced_dtype(leaf: Any, *, widen: bool) -> Any:
    dtype = jnp.result_type(float) if isinstance(leaf, float) else leaf.dtype
    return jax.dtypes.canonicalize_dtype(widened(dtype) if widen else dtype, allow_extended_dtype=True)


def _explain(error: Exception, batch: Sequence[Value]) -> str:
    text = str(error)
    layer = _TRAINING_ERRORS.get(type(error).__name__)
    if layer is None and ("Dropout requires a key" in text or "`deterministic` is False" in text):
        layer = "dropout"
    if layer is not None:
        return f"the model runs {layer} in training mode. {INFERENCE_ADVICE}"
    advice = (
        "The first axis of x must be the batch, as in x[:1], and the model must accept any batch size. Put what "
        "differs between examples, such as a mask, into x, as a tuple or a dict, and give options as call_kwargs."
    )
    if "deterministic" in text or "use_running_average" in text:
        advice = INFERENCE_ADVICE
    shapes = ", ".join(str(value.shape) for value in batch)
    return f"{FAILED} an input of shape {shapes}: {type(error).__name__}: {text}\n{advice}"
