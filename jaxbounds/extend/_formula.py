"""The door to every function of a net and its parameters: checks, then statistics, then the formula."""

import collections
import dataclasses
import enum
import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

import jax
import numpy as np

from jaxbounds._base import (
    Bound,
    Measure,
    Params,
    Status,
    as_float,
    filtered_jit,
    flag,
    is_traced,
    precise,
    to_host,
    traced_number,
    xp,
)
from jaxbounds.extend._hypotheses import UnmetHypothesisError
from jaxbounds.extend._reference import has_seen, seen_error
from jaxbounds.extend._results import as_arrays
from jaxbounds.extend._staged import Staged
from jaxbounds.extend._weights import Weights
from jaxbounds.margins import Sample, choose_margin, sample_status, warn_of_copies
from jaxbounds.network import Net, bind, check_net, is_connected, match_reference

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output", covariant=True)
_TRUST = "trust_reference"


class _Role(enum.Enum):
    MARGIN = enum.auto()
    DELTA = enum.auto()
    POSITIVE = enum.auto()
    REFERENCE = enum.auto()


Margin = Annotated[Any, _Role.MARGIN]
"""The margin γ. The caller may give None, and the formula then receives the default margin of its sample."""
Delta = Annotated[Any, _Role.DELTA]
"""The probability δ with which a bound may fail."""
Positive = Annotated[Any, _Role.POSITIVE]
"""A positive number, or None. It is traced, so that a new value compiles nothing."""
Reference = Annotated[Any, _Role.REFERENCE]
"""The caller gives None for zero, "identity" or a parameter tree. The formula receives None or `Weights`."""


class Formula(Protocol[Arguments, Output]):
    def __call__(self, net: Net, params: Params, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Output: ...


Body = Callable[Concatenate[Weights, Arguments], Output]


@overload
def formula(function: Body[Arguments, Output], /) -> Formula[Arguments, Output]: ...
@overload
def formula(
    *, name: str | None = None, mask_arrays: bool = True
) -> Callable[[Body[Arguments, Output]], Formula[Arguments, Output]]: ...
def formula(function: Any = None, /, *, name: str | None = None, mask_arrays: bool = True) -> Any:
    """Turns a function of `(weights, …)` into one of `(net, params, …)` that checks its arguments and is compiled.

    Arguments annotated as `Sample`, `Margin`, `Delta`, `Positive` or `Reference` are checked and prepared, whatever
    they are called. Other arrays are traced, and all else is static. If the weights or one of those arguments is
    bad, the result is NaN and its status says why. A function with a `Sample`, a `Delta` and a `Reference` refuses a
    reference that has plainly seen the data, and so gains the argument `trust_reference`, as the bounds have it.

    Args:
      function: It receives `Weights`, and returns the result of `measure` or `bound`, or arrays.
      name: What results and refusals call it. By default, the function's name.
      mask_arrays: If False, arrays are returned as they are, so that one bad layer leaves the others' numbers.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> @jb.extend.formula
      ... def mean_norm(weights):
      ...     return jb.extend.measure(weights.norms.mean())
      >>> params = {"w": 3 * jnp.eye(2)}
      >>> mean_norm(jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2))), params)
      mean_norm = 3
    """
    if function is None:
        return functools.partial(formula, name=name, mask_arrays=mask_arrays)
    return _door(function, name, mask_arrays, on_host=False)


def host_formula(
    name: str | None = None, *, mask_arrays: bool = True
) -> Callable[[Body[Arguments, Output]], Formula[Arguments, Output]]:
    """`formula` for a function that is written with `xp`. Known values run in NumPy's float64, and compile nothing."""
    return functools.partial(_door, name=name, mask_arrays=mask_arrays, on_host=True)


def _door(function: Any, name: str | None, mask_arrays: bool, *, on_host: bool) -> Any:
    title, own = name or function.__name__, inspect.signature(function, eval_str=True)
    options = list(own.parameters.values())[1:]
    if not own.parameters or any(option.name in ("net", "params") for option in options):
        raise ValueError(f"{title} must take (weights, ...); its callers then pass (net, params, ...)")
    roles = {option.name: role for option in options if (role := _role(option.annotation))}
    first = [inspect.Parameter(word, inspect.Parameter.POSITIONAL_OR_KEYWORD) for word in ("net", "params")]
    shown = [option.replace(annotation=option.empty) if option.name in roles else option for option in options]
    if checks_reference := {Sample, _Role.DELTA, _Role.REFERENCE} <= set(roles.values()):
        shown.append(inspect.Parameter(_TRUST, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool))
    signature = own.replace(parameters=sorted([*first, *shown], key=lambda parameter: parameter.kind))
    inner = own.replace(parameters=options)

    @np.errstate(all="ignore")
    def run(weights: Weights, arguments: dict[str, Any]) -> Any:
        arguments, status = _prepared(weights, arguments, roles)
        is_checked = checks_reference and not arguments.pop(_TRUST, False)
        given = inspect.BoundArguments(inner, collections.OrderedDict(arguments))
        try:
            result = function(weights, *given.args, **given.kwargs)
        except UnmetHypothesisError as error:
            error.args = (f"{title} {error.reason}",)
            raise
        result = _with_references_checked(result, weights, arguments) if is_checked else result
        return _finished(result, title, weights, status, mask_arrays)

    def of_leaves(net: Net, leaves: Any, arguments: dict[str, Any]) -> Any:
        return run(Weights(bind(net, leaves)), arguments)

    of_leaves.__name__ = function.__name__
    traced, staged = filtered_jit(of_leaves), Staged(run)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        net, params = arguments.pop("net"), arguments.pop("params")
        check_net(net)
        arguments |= _checked(net, arguments, roles)
        if isinstance(params, Weights):
            return run(params, arguments)
        leaves = net._graph.layout.match(params)
        if is_traced((leaves, arguments)):
            return traced(net, leaves, arguments)
        weights = Weights(bind(net, leaves))
        arguments |= {name: weights._bind(arguments[name]) for name, role in roles.items() if role is _Role.REFERENCE}
        samples = [value for value in arguments.values() if isinstance(value, Sample)]
        dtype = np.result_type(weights.dtype, *(sample.log_input_norm.dtype for sample in samples))
        result = as_arrays(run(weights, to_host(arguments)), dtype) if on_host else staged(weights, arguments)
        _report_slips(result, samples)
        return result

    # The function itself, not True: a wrapper made with functools.wraps copies these attributes.
    vars(call).update(__signature__=signature, accepts_weights=call, runs_on_host=on_host and call)
    return call


def _role(annotation: Any) -> Any:
    """What an argument is, also where it may be None."""
    if annotation is Sample or isinstance(annotation, _Role):
        return annotation
    return next(filter(None, map(_role, typing.get_args(annotation))), None)


def _checked(net: Net, arguments: Mapping[str, Any], roles: Mapping[str, Any]) -> dict[str, Any]:
    """On the host, where a bad value can still raise."""
    checked: dict[str, Any] = {}
    for name, role in roles.items():
        value = arguments[name]
        if role is Sample and not isinstance(value, Sample):
            raise ValueError(f"{name} must be the result of observe(net, params, x, y), not a {type(value).__name__}")
        if role is _Role.DELTA:
            checked[name] = traced_number(name, value, "(0, 1)")
        elif role in (_Role.MARGIN, _Role.POSITIVE) and value is not None:
            checked[name] = traced_number(name, value)
        elif role is _Role.REFERENCE and not isinstance(value, Weights):
            checked[name] = match_reference(net, value)
    return checked


def _prepared(weights: Weights, arguments: Mapping[str, Any], roles: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """The arguments as the formula receives them, and the status of them all."""
    prepared, status = dict(arguments), weights._kernels.status
    samples = [value for value in arguments.values() if isinstance(value, Sample)]
    for sample in samples:
        status = status | sample_status(sample, weights._kernels)
    for name, role in roles.items():
        value = arguments[name]
        if role is _Role.REFERENCE:
            prepared[name] = weights._bind(value)
            status = status | weights.minus(prepared[name])._kernels.status
        elif role is _Role.MARGIN and value is None:
            if not samples:
                raise ValueError(f"there is no sample to take a default margin from; pass {name}=")
            prepared[name], margin_status = choose_margin(samples[0], None)
            status = status | margin_status
        elif role is not Sample and value is not None:
            prepared[name] = as_float(value) if weights._kernels.is_traced else precise(value)
            status = status | flag(~((value > 0) & (value < (1 if role is _Role.DELTA else np.inf))), Status.BAD_OPTION)
    return prepared, status


def _is_bound(part: Any) -> bool:
    return isinstance(part, Bound)


def _with_references_checked(result: Any, weights: Weights, arguments: Mapping[str, Any]) -> Any:
    sample = next(value for value in arguments.values() if isinstance(value, Sample))

    def checked(part: Any) -> Any:
        for reference in (value for value in arguments.values() if isinstance(value, Weights) and _is_bound(part)):
            seen = has_seen(weights._kernels, reference._kernels, sample, part.value)
            part = dataclasses.replace(part, status=part.status | flag(seen, Status.SEEN_REFERENCE))
        return part

    return jax.tree.map(checked, result, is_leaf=_is_bound)


def _report_slips(result: Any, samples: Sequence[Sample]) -> None:
    """Where values are known, a slip raises or warns."""
    for bound in filter(_is_bound, jax.tree.leaves(result, is_leaf=_is_bound)):
        if int(bound.status) == Status.SEEN_REFERENCE:
            raise seen_error(bound.claim.name)
        if samples and samples[0]._marks is not None and not bound.vacuous:
            warn_of_copies(samples[0]._marks)


def _finished(result: Any, name: str, weights: Weights, status: jax.Array, mask_arrays: bool) -> Any:
    net = weights.net

    def finish(part: Any) -> Any:
        if isinstance(part, Measure | Bound):
            # A bound leaves nothing out: it pays for such leaves, does not need them, or refuses.
            claim = dataclasses.replace(
                part.claim, name=name, left_out=net.left_out if isinstance(part, Measure) else ()
            )
            if ending := is_connected(net) and net._graph.original.ending:
                note = f"the outputs meant are the logits, before the model's final {ending}"
                claim = dataclasses.replace(claim, assumptions=tuple(dict.fromkeys([*claim.assumptions, note])))
            part = dataclasses.replace(part, fingerprint=weights.fingerprint) if isinstance(part, Bound) else part
            return dataclasses.replace(part, claim=claim, layer_names=net.layer_names)._flagged(status)
        return xp.where(status == 0, precise(part), np.nan) if mask_arrays else part

    return jax.tree.map(finish, result, is_leaf=lambda part: isinstance(part, Measure | Bound))
