"""From an ordinary model to trained weights and a certificate, in one call."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxbounds import bounds
from jaxbounds._base import (
    Bound,
    Params,
    UnsupportedError,
    checked_choice,
    checked_number,
    listed,
    progress_bar,
    whole_number,
)
from jaxbounds._codec import coded_paths, decode, nearest_step_index, step_of
from jaxbounds.bounds import Correlated, checked_choices, features_of, head_of, require_vouched_encoder, with_constant
from jaxbounds.compression import encode
from jaxbounds.curvature import Trainable, activations_of
from jaxbounds.edits import require_writable, with_weights
from jaxbounds.margins import checked_examples
from jaxbounds.network import Net, arrays_of, bind, chosen_layers, input_tree, layers_of, tree_of
from jaxbounds.tracing import trace
from jaxbounds.training._descent import Descent, descend
from jaxbounds.training._losses import bounded_loss, counted_labels, random_batches
from jaxbounds.training._quantization import FIRST_FIXED, quantization_aware
from jaxbounds.training._readout import ROUNDS, constant_for, fit_readout
from jaxbounds.training._trainable import for_inference

_BATCH = 32
# A default run has about this many multiplications, counting each activation as 40, within limits on its steps.
_WORK, _ACTIVATION_COST, _FEWEST_STEPS, _MOST_STEPS, _MOST_EPOCHS = 2e12, 40, 2000, 100_000, 300
_RATE, _STEP_RATE = 0.05, 0.01
# A leaf that starts at its reference, as a bias does, first has this step.
_FIRST_STEP = 0.1


class Certified(NamedTuple):
    """What `certify` gives. `bounds.compression(net, data, x, y, reference=…, candidates=…)` checks it again.

    Attributes:
      params: The trained parameters, which the model accepts. The bound is about exactly these.
      bound: The certificate.
      data: The bytes that `params` are decoded from.
      net: The traced model.
      reference: What the bytes are added to: zeros, but for leaves that start at 1, such as a norm's scales, and
        those that do not train.
      candidates: Yours, doubled for each leaf, which pays for the reference.
    """

    params: Params
    bound: Bound
    data: bytes
    net: Net
    reference: Params
    candidates: int

    def __repr__(self) -> str:
        return f"Certified(params=<tree>, data=<{len(self.data):,} bytes>, bound=<below>)\n{self.bound!r}"


class CertifiedHead(NamedTuple):
    """What `certify` gives by PAC-Bayes. `bounds.pac_bayes(net, posterior, x, y, reference=…, …)` checks it again.

    Attributes:
      params: The model's parameters, with the posterior's mean. The bound is about the noisy net, and not about these.
      bound: The certificate.
      posterior: A flat dict of arrays, which `numpy.savez` can hold.
      net: The traced model.
      reference: The initial parameters, of which the last layer's do not matter.
      candidates: Yours.
    """

    params: Params
    bound: Bound
    posterior: dict[str, np.ndarray]
    net: Net
    reference: Params
    candidates: int

    def __repr__(self) -> str:
        return f"CertifiedHead(params=<tree>, posterior=<arrays>, bound=<below>)\n{self.bound!r}"


def certify(
    model: Any,
    x: Any,
    y: Any,
    *,
    method: Literal["compression", "pac_bayes"] = "compression",
    layers: Any = None,
    delta: float = 0.05,
    steps: int | None = None,
    bit_cost: float = 5.0,
    initial: Params | None = None,
    seed: int = 0,
    candidates: int = 1,
    call_kwargs: Mapping[str, Any] | None = None,
    trust_constants: bool = False,
    trust_labels: bool = False,
    progress: bool = True,
) -> Any:
    """Trains your model so that its test error can be certified from the training set alone, and certifies it.

    By "compression", the weights are trained to be few small whole numbers, times a learned step for each leaf. The
    certificate is `bounds.compression` of their bytes, so `steps`, `bit_cost`, `initial` and `seed` may be chosen by
    its result. By "pac_bayes", only the last dense layer is trained, as a Gaussian with correlated weights. That is
    much tighter on good features, and certifies a net that draws those weights afresh for each prediction.
    The model runs as at inference: dropout is off, and batch norm keeps its initial statistics, which cost little.

    Args:
        model: A linen module, an NNX module, or with `initial` any model that `trace` takes.
        x: The training inputs: independent examples, not augmented copies.
        y: Their labels.
        method: "compression" or "pac_bayes".
        layers: Train and pay for only these, as for `truncate`. The others keep their `initial` values, for which you
            must vouch with `trust_constants`.
        delta: The probability, over the draw of the sample, with which the bound may fail.
        steps: The number of updates, on batches of 32. By default they follow from the model's size and the data's,
            and take up to about ten minutes on two cores. "pac_bayes" makes nine passes of its own; with 0 it takes the
            last layer of `initial` for the mean, and fits only the covariance.
        bit_cost: The loss that a bit is worth, times n. More gives fewer weights.
        initial: The parameters to start from. They may depend on the data, except for batch statistics.
        seed: Fixes the initial weights, the batches and the noise.
        candidates: How many architectures and preprocessings you could have chosen among, by this data.
        call_kwargs: As for `trace`. An argument of the model such as `train` is set for inference.
        trust_constants: As for `bounds.compression`. It also vouches for the leaves that do not train, such as those
            of a frozen encoder, which the reference then holds.
        trust_labels: As for `trace`.
        progress: Show the steps made, on standard error.

    Returns:
        A record with `params` and `bound`, and what checks them: the `data` or the `posterior`, and the `net`,
        `reference` and `candidates`.

    Examples:
        >>> import jaxbounds as jb
        >>> x, y = jb.datasets.digits().train
        >>> bool(jb.training.certify(jb.models.MLP(()), x, y, steps=1000, progress=False).bound.value < 0.6)
        True
    """
    checked_choice("method", method, ("compression", "pac_bayes"))
    bit_cost, seed = checked_number("bit_cost", bit_cost, "[0, inf)"), whole_number("seed", seed, 0)
    example = jax.tree.map(lambda array: array[:1], input_tree(x))
    model, initial, options = for_inference(model, initial, example, seed, call_kwargs)
    net = trace(model, initial, example, call_kwargs=options, trust_labels=trust_labels)
    checked_choices(net, delta, candidates, trust_constants)
    x = checked_examples(net, x)
    labels, counted = counted_labels(net, x, y)
    if method == "pac_bayes":
        _require_head(net, layers, trust_constants)
        keeps_mean = steps is not None and not whole_number("steps", steps, 0)
        posterior, params = _fitted_head(net, initial, x, labels, keeps_mean, progress)
        checks: Any = {"reference": initial, "candidates": candidates, "trust_constants": trust_constants}
        bound = bounds.pac_bayes(net, posterior, x, y, delta=delta, **checks)
        return CertifiedHead(params, bound, posterior, net, initial, candidates)
    steps = _default_steps(net, len(counted)) if steps is None else whole_number("steps", steps, 1)

    paths, start = coded_paths(net), Trainable(net, initial, only=None if layers is None else _leaves_in(net, layers))
    arrays = arrays_of(net, initial) | start.moving
    # The start may depend on the data, even by a module's own initializer, so the reference takes one paid bit from it.
    base = {path: jnp.full_like(array, (array == 1).all()) for path, array in arrays.items()}
    candidates = int(candidates) * 2 ** len(base)
    fixed = [path for path in paths if path not in start.moving and (arrays[path] != base[path]).any()]
    _require_free(net, fixed, trust_constants)
    base |= {path: jnp.asarray(arrays[path], jnp.float32) for path in fixed}
    batches = random_batches(x, labels, counted, _BATCH, seed)
    with progress_bar("Steps", steps, shown=progress) as advance:
        integers, sizes = _train_integers(start, base, batches, steps, bit_cost / len(counted), seed, advance)

    # A leaf of zeros takes the step of the one before it, which is the cheapest to send.
    step, chosen = 1.0, {}
    for path in paths:
        step = chosen[path] = sizes[path] if path in integers and integers[path].any() else step
    trained = {path: base[path] + chosen[path] * integers.get(path, 0) for path in paths}
    reference = tree_of(net, base)
    data = encode(net, tree_of(net, trained), step=chosen, reference=reference)
    checks = {"reference": reference, "candidates": candidates, "trust_constants": trust_constants}
    bound = bounds.compression(net, data, x, y, delta=delta, **checks)
    return Certified(decode(net, data, reference=reference), bound, data, net, reference, candidates)


def _leaves_in(net: Net, layers: Any) -> set[str]:
    chosen = (layers_of(net)[index] for index in chosen_layers(net, layers))
    return {path for layer in chosen for value in (layer.kernel, layer.bias) if value for path in value.leaves}


def _require_head(net: Net, layers: Any, trust_constants: bool) -> None:
    head = head_of(net)
    if layers is not None and [layers_of(net)[index] for index in chosen_layers(net, layers)] != [head]:
        raise UnsupportedError(
            f"method='pac_bayes' trains the last dense layer alone, so layers must name just '{head.name}'. For more, "
            "use method='compression', or train_posterior."
        )
    require_vouched_encoder(net, trust_constants)
    require_writable(net, [layers_of(net).index(head)], "Give the model a plain last layer.")


def _fitted_head(
    net: Net, initial: Params, x: Any, labels: Any, keeps_mean: bool, progress: bool
) -> tuple[Any, Params]:
    """The posterior, and the parameters at its mean."""
    head, features = head_of(net), features_of(net, initial, x)
    if not np.isfinite(features).all():
        raise ValueError(f"what layer '{head.name}' reads is not finite; check the inputs and the initial weights")
    index, power, given = layers_of(net).index(head), constant_for(features), None
    if keeps_mean:
        weights = bind(net, initial)
        kernel, bias = weights.kernels[index], weights.biases[index]
        given = np.asarray(kernel) if head.bias is None else np.vstack([kernel, np.asarray(bias) / 2.0**power])
        given = np.hstack([-given, given]) / 2 if head.outputs == 1 else given
    with progress_bar("Rounds", ROUNDS, shown=progress) as advance:
        found = fit_readout(with_constant(net, features, power), labels, max(2, head.outputs), given, advance)
    mean = np.diff(found[0]) if head.outputs == 1 else found[0]
    biases: Any = {} if head.bias is None else {index: mean[-1] * 2.0**power}
    posterior = {name: np.asarray(part) for name, part in Correlated(*found, np.int32(power))._asdict().items()}
    return posterior, with_weights(net, initial, {index: mean[: head.fan_in]}, biases)  # type: ignore[dict-item]


def _require_free(net: Net, fixed: list[str], trust_constants: bool) -> None:
    """The leaves that do not train are not paid for, so they must not have come from the data."""
    graph = net._graph
    if trained := [p for p in fixed if p in graph.statistics and any(p in v.leaves for v in graph.trained_values)]:
        raise ValueError(f"'{trained[0]}' holds trained batch statistics; start from a model with its initial ones")
    if fixed and not trust_constants:
        raise UnsupportedError(
            f"the bound would not pay for the leaves that do not train: {listed(fixed)}. If they were fixed without "
            "looking at the training data, say so with trust_constants=True."
        )


def _default_steps(net: Net, examples: int) -> int:
    multiplying = [layer for layer in layers_of(net) if layer.operator.kind != "embedding"]
    products = sum(layer.positions * layer.parameter_count for layer in multiplying)
    work = products + _ACTIVATION_COST * activations_of(net)
    return int(max(_FEWEST_STEPS, min(_WORK / (work * _BATCH), _MOST_STEPS, _MOST_EPOCHS * examples / _BATCH)))


def _train_integers(
    start: Trainable,
    base: Mapping[str, jax.Array],
    batches: Iterator[tuple[Any, Any]],
    steps: int,
    price: float,
    seed: int,
    advance: Callable[[int], None],
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """The whole numbers of each trainable leaf, and its step. Steps are learned until the numbers begin to be fixed."""
    offsets = {path: leaf - base[path] for path, leaf in start.moving.items()}
    logs = {
        path: jnp.log(jnp.sqrt(jnp.mean(a**2)) if a.any() else jnp.float32(_FIRST_STEP)) for path, a in offsets.items()
    }
    units = {path: offset / jnp.exp(logs[path]) for path, offset in offsets.items()}
    free_steps = int(FIRST_FIXED * steps)

    def rate(count: jax.Array) -> jax.Array:
        done = count.astype(jnp.float32)
        decay = jnp.interp(done / steps, jnp.array([0, 0.4, 0.65, 0.95, 1]), jnp.array([1, 1, 0.4, 0.2, 0.05]))
        return _RATE * jnp.minimum(1, done / 50) * decay

    def objective(weights: Any, _: None, x: Any, y: jax.Array) -> Any:
        units, logs = weights
        moving = {path: base[path] + jnp.exp(logs[path]) * unit for path, unit in units.items()}
        loss = bounded_loss(start.net, start.outputs(moving, x), y)
        return loss, (loss, None)

    step_rates = jnp.asarray(_STEP_RATE * np.maximum(0, 1 - np.arange(steps) / max(1, free_steps)), jnp.float32)
    optimizers = {
        "units": quantization_aware(optax.adam(rate, b2=0.99), 1.0, steps=steps, bit_cost=price, seed=seed),
        "logs": optax.adam(lambda count: step_rates[count], b2=0.99),
    }
    descent = Descent(objective, optax.partition(optimizers, ("units", "logs")))
    state = descend(descent.step, descent.start((units, logs)), islice(batches, free_steps), lambda *_: advance(1))
    units, logs = state.weights
    sizes = {path: step_of(nearest_step_index(math.exp(log))) for path, log in logs.items()}
    state = state._replace(weights=(units, {path: jnp.float32(math.log(size)) for path, size in sizes.items()}))
    state = descend(descent.step, state, islice(batches, steps - free_steps), lambda *_: advance(1))
    integers = {path: np.rint(unit) for path, unit in state.weights[0].items()}
    if not all(np.isfinite(each).all() for each in integers.values()):
        raise ValueError("training diverged. Scale the inputs to a size of about 1, as by dividing pixels by 255.")
    return integers, sizes
