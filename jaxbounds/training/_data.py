"""The data of `train`, which goes through the checks that the analysis makes."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import as_array, as_targets
from jaxbounds.margins import checked_data, require_no_broadcast, require_shifted
from jaxbounds.network import input_tree, named_inputs
from jaxbounds.tracing import trace
from jaxbounds.training._losses import check_labels, cross_entropy
from jaxbounds.training._trainable import Trainable, Tree


def on_device(x: Tree, y: Any) -> tuple[Tree, jax.Array]:
    """A list, or a tuple with a member for each label, holds the rows of one array. Nothing is compiled."""
    y = as_targets(y)
    is_tree = isinstance(x, Mapping) or (isinstance(x, tuple) and y.shape[:1] != (len(x),))
    x = input_tree(x) if is_tree else as_array(x)
    if y.ndim == 0 or len(y) == 0 or {array.shape[:1] for array in jax.tree.leaves(x)} != {y.shape[:1]}:
        shapes = jax.tree.map(jnp.shape, x)
        raise ValueError(f"x and y have shapes {shapes} and {y.shape}, but need one leading axis that is not empty.")
    named_inputs(x)
    return jax.tree.map(lambda array: array if isinstance(array, jax.Array) else jax.device_put(array), (x, y))


def check_data(
    model: Trainable, x: Tree, y: jax.Array, loss: Callable[..., jax.Array], options: Any, *, trust_labels: bool
) -> None:
    def tried(x: Tree) -> Any:
        weights, statistics = model.init(jax.random.key(0), x)
        return model.merge(weights, statistics), model.apply(weights, statistics, jax.random.key(0), x)[0]

    tree, outputs = jax.eval_shape(tried, x)
    if loss is cross_entropy:
        check_labels(np.asarray(y), outputs.shape)
    elif isinstance(outputs, jax.ShapeDtypeStruct):
        require_no_broadcast(outputs.shape[1:], loss, y)
    if trust_labels:
        return
    require_shifted(x, y)
    if loss is cross_entropy and y.ndim == 2:
        inference = type(model)(model.model, options or {}).in_mode(training=False)
        try:
            net = trace(inference.model, tree, x, call_kwargs=inference.options)
        except ValueError:
            return  # A model that cannot be read can still be trained, and will get no certificate.
        checked_data(net, x, y)
