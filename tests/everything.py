"""Every public array function, as one function of a checkpoint, for the tests that must reach them all."""

import functools

import jax
import jax.numpy as jnp

import jaxbounds as jb
from jaxbounds.network import bind
from jaxbounds.sweeps._catalogue import BUILTIN


def of_a_network(net, params, x, y, reference=None, *, refused=()):
    """Results by public name. Exactly the functions named in `refused` must refuse the net."""
    results = _sharing_norms(net, params, x, y, jb.observe(net, params, x, y, reference=reference, gains=True))
    assert {name for name, result in results.items() if result is None} == set(refused)
    return {name: result for name, result in results.items() if result is not None}


def _sharing_norms(net, tree, x, y, sample):
    # Not through `formula`, which would give every result one name.
    weights = jb.extend.Weights(bind(net, tree))
    calls = {
        "observe": lambda: sample,
        "margin": lambda: jb.margin(net.apply(tree, x), y),
        "disagreement": lambda: jb.disagreement(net, tree, tree, x),
        "activations": lambda: jb.activations(net, tree, x),
        "ramp_risk": lambda: jb.ramp_risk(sample.margins, 1),
        "margin_error": lambda: jb.margin_error(sample.margins),
        "normalized_margins": lambda: jb.normalized_margins(net, weights, sample),
        "input_margins": lambda: jb.input_margins(net, weights, sample),
        "all_layer_margins": lambda: jb.all_layer_margins(net, weights, sample),
        "spectral_log_covering_number": lambda: jb.spectral_log_covering_number(net, weights, sample),
        "truncate": lambda: jb.truncate(net, tree, rank=2),
        "split_layers": lambda: jb.split_layers(net, tree, energy=0.9, inputs=x),
        "rebalance": lambda: jb.rebalance(net, tree),
    }
    for name in (
        "spectral_norms",
        "singular_values",
        "soft_ranks",
        "stable_ranks",
        "effective_ranks",
        "unit_capacities",
        "unit_impacts",
        "layers",
    ):
        calls[name] = functools.partial(getattr(jb, name), net, weights)
    for name, column in BUILTIN.items():
        if name.startswith(("curvature", "jiang")):
            continue
        calls[name] = functools.partial(column.function, net, weights, *[sample] * bool(column.sample_argument))

    def result(call):
        try:
            return call()
        except jb.UnsupportedError:
            return None

    return {name: result(call) for name, call in calls.items()}


def of_arrays(w, kernel):
    functions = {
        "spectral_norm": lambda: jb.linalg.spectral_norm(w),
        "spectral_norm_upper": lambda: jb.linalg.spectral_norm_upper(w),
        "singular_values": lambda: jb.linalg.singular_values(w),
        "schatten_norm": lambda: jb.linalg.schatten_norm(w, 0.5),
        "power_law_exponent": lambda: jb.linalg.power_law_exponent(w),
        "truncate": lambda: jb.linalg.truncate(w, 4),
        "split": lambda: jb.linalg.split(w, threshold=1.0),
        "conv_norm": lambda: jb.linalg.conv_norm(kernel, (16, 16)),
        "conv_norm_upper": lambda: jb.linalg.conv_norm_upper(kernel, (16, 16), strides=2),
        "conv_singular_values": lambda: jb.linalg.conv_singular_values(kernel, (4, 4)),
        "schatten_log_covering_number": lambda: jb.linalg.schatten_log_covering_number(
            jnp.abs(w).max(), 1, (4, 4), epsilon=0.1, examples=10
        ),
    }
    return {f"linalg.{name}": function() for name, function in functions.items()}


def of_descent(net, params, x, y):
    return {
        "stability.gradient_bound": jb.stability.gradient_bound(net, params, x),
        "stability.model_hessian_norm": jb.stability.model_hessian_norm(net, params, x),
        "stability.least_loss_eigenvalue": jb.stability.least_loss_eigenvalue(net, params, x, y),
        **{f"curvature.{name}": getattr(jb.curvature, name)(net, params, x, y) for name in jb.curvature.__all__},
        "gradient of a bound": jax.grad(
            lambda p: jb.bounds.spectral_margin(net, p, jb.observe(net, p, x, y)).log_value
        )(params),
    }
