"""One column of a table: what its function is given, and the numbers that it gives."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbounds._base import Bound, Measure, Result, Status, UnsupportedError, check_shape, floating, replace_leaves, xp
from jaxbounds.extend import Weights
from jaxbounds.margins import ACCUMULATORS, Accumulator

# What a column's function is given if it names it.
_OFFERED = ("x", "y", "key", "reference", "margin", "delta", "loss", "trust_reference")


class Cell(NamedTuple):
    """A number, the logarithm of another to be added to it in float64, and a status."""

    plain: Any
    log: Any
    status: Any


class BoundCell(Cell):
    """That of a `Bound`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tree:
    """A parameter tree as its arrays by path, for a function that does not take `Weights`."""

    arrays: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Column:
    """A function `(net, params[, sample], …)`.

    Attributes:
      optional: It is skipped where its theorem does not apply.
      asks: What it reads of a sample, beyond what every sample has. A user's function may read anything.
      may_be_empty: It is undefined for some sound weights, which is then no fault of the checkpoint.
      is_ours: It is one of the package's, with no option changed, so that its name says what it computes.
    """

    name: str
    function: Callable[..., Any]
    optional: bool = False
    asks: tuple[Accumulator, ...] = ACCUMULATORS
    may_be_empty: bool = False
    is_ours: bool = False

    @property
    def without_options(self) -> Callable[..., Any]:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return function

    @property
    def takes_weights(self) -> bool:
        """Whether it was made by `extend.formula`, and so can share the other columns' norms."""
        return getattr(self.without_options, "accepts_weights", None) is self.without_options

    @property
    def runs_on_host(self) -> bool:
        return getattr(self.without_options, "runs_on_host", None) is self.without_options

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def sample_argument(self) -> str | None:
        """The name of the argument that takes the sample, if there is one."""
        parameters = self._signature.parameters.values()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        others = [p.name for p in positional[2:] if p.default is p.empty and p.name not in _OFFERED]
        if len(positional) < 2 or len(others) > 1:
            raise ValueError(
                f"a column's function must take (net, params) or (net, params, sample), and besides only "
                f"{', '.join(_OFFERED)} and arguments with defaults: {self.function!r} does not"
            )
        return next(iter(others), None)

    @functools.cached_property
    def named(self) -> set[str]:
        """The offered arguments that the function has, and that are not already set."""
        later = list(self._signature.parameters)[2:]
        return {name for name in _OFFERED if name in later and name not in getattr(self.function, "keywords", {})}

    def arguments(self, offered: Mapping[str, Any], sample: Any, params: Tree | None) -> dict[str, Any]:
        """What `cells` needs besides the weights."""
        if sample is None and (self.sample_argument or self.named & {"x", "y"}):
            raise UnsupportedError("it needs the training data; pass train=")
        given = {name: value for name, value in offered.items() if name in self.named}
        given |= {self.sample_argument: sample} if self.sample_argument else {}
        return given | ({} if params is None else {list(self._signature.parameters)[1]: params})

    def cells(self, weights: Weights, arguments: Mapping[str, Any]) -> Mapping[str, Cell]:
        """Each number that the function gives, by the name of its column in the table."""
        template = weights.net._graph.layout.template
        given: Any = dict(zip(self._signature.parameters, (weights.net, weights), strict=False))
        given |= {
            name: replace_leaves(template, v.arrays) if isinstance(v, Tree) else v for name, v in arguments.items()
        }
        call = inspect.BoundArguments(self._signature, given)
        try:
            result = self.function(*call.args, **call.kwargs)
        except jax.errors.JAXTypeError as error:
            error.add_note(f"Column '{self.name}' runs under jit: write it with jax.numpy, and without float() or if.")
            raise
        found: dict[str, Cell] = collections.OrderedDict()
        for name, cell in _cells(self.name, result, weights):
            require_new(name, found)
            found[name] = cell._replace(status=cell.status & ~int(Status.UNDEFINED)) if self.may_be_empty else cell
        return found


def require_new(name: str, taken: Any) -> None:
    if name in taken:
        raise ValueError(f"two columns are named '{name}'; name your own with a mapping {{name: function}}")


def _numbers(value: Any) -> jax.Array:
    array = xp.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError
    return floating(array)


def _cells(name: str, result: Any, weights: Weights) -> Iterator[tuple[str, Cell]]:
    layer_names = weights.net.layer_names
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from _cells(f"{name}.{key}", part, weights)
        return
    cell: Cell
    if isinstance(result, Bound):
        cell = BoundCell(result.empirical_risk, result.log_gap, result.status)
    elif isinstance(result, Measure):
        cell = Cell(xp.minimum(result.value, 0), xp.where(result.value < 0, -np.inf, result.log_value), result.status)
    else:
        value, status = (result.value, result.status) if isinstance(result, Result) else (result, 0)
        try:
            cell = Cell(_numbers(value), np.float32(-np.inf), weights._kernels.status | status)
        except (TypeError, ValueError):
            raise ValueError(f"column '{name}' must give numbers, not this {type(result).__name__}") from None
    if cell[0].shape == ():
        yield name, cell
        return
    fault = f"column '{name}' must give one number, one for each of the {len(layer_names)} layers, or a dict of those"
    check_shape(cell[0], [len(layer_names)], fault + ", not an array of shape {shape}")
    for layer_name, *parts in zip(layer_names, *xp.broadcast_arrays(*cell), strict=True):
        yield f"{name}.{layer_name}", Cell(*parts)
