"""Certified accuracy against radius, for a Fashion-MNIST CNN that is trained with the cap, and for one without it.

python benchmarks/certified_radii.py [PLOT.png]
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _timing import hardware, print_table
from matplotlib.figure import Figure

import jaxbounds as jb

RADII, STEPS, ATTACKED = (0, 0.25, 0.5, 1.0), 3000, 500


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        for channels in (16, 32):
            x = nn.relu(nn.Conv(channels, (4, 4), 2)(x))
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


@jax.jit
def survives(params, x, y, radius):
    """Whether 50 steps of projected gradient descent on the margin find no error within the radius."""

    def lengths(move):
        return jnp.sqrt(jnp.square(move).sum((1, 2, 3), keepdims=True)) + 1e-12

    def margins(move):
        return jb.margin(Network().apply(params, x + move), y)

    move, right = jnp.zeros_like(x), jnp.ones(len(x), bool)

    def step(state, _):
        move, right = state
        found, back = jax.vjp(margins, move)
        (slope,) = back(jnp.ones_like(found))
        move -= radius / 10 * slope / lengths(slope)
        return (move * jnp.minimum(1, radius / lengths(move)), right & (found > 0)), None

    return jax.lax.scan(step, (move, right), length=51)[0][1]


def main(plot=None):
    (x, y), (x_test, y_test) = jb.datasets.fashion_mnist()
    net = jb.trace(Network(), jax.eval_shape(Network().init, jax.random.key(0), x[:1]), x[:1])
    adam, ax, rows = (
        optax.adam(optax.cosine_decay_schedule(3e-3, STEPS)),
        Figure((6, 3.6), layout="constrained").subplots(),
        [],
    )
    cap = jb.training.spectral_projection(net, {"*": 1.0, "head": 8.0})
    for name, optimizer in {"with the cap": optax.chain(adam, cap), "without it": adam}.items():
        params = jb.training.train(Network(), optimizer, x, y, steps=STEPS, batch_size=64).params
        radii = np.asarray(jb.certified_radii(net, params, x_test, y_test))
        ax.plot(np.sort(radii), 1 - np.arange(1, len(radii) + 1) / len(radii), label=name)
        for radius in RADII:
            attacked = np.asarray(survives(params, x_test[:ATTACKED], y_test[:ATTACKED], radius))
            assert attacked[radii[:ATTACKED] > radius].all()
            bound = np.ceil(1000 * jb.bounds.binomial_upper(int((radii <= radius).sum()), len(radii), 0.05)) / 1000
            rows.append(
                [name, radius, *(f"{share:.1%}" for share in ((radii > radius).mean(), attacked.mean(), bound))]
            )
    ax.set(xlim=(0, 2.5), ylim=(0, 1), xlabel="radius in ℓ₂, for pixels from 0 to 1", ylabel="certified accuracy")
    ax.legend(frameon=False)
    if plot:
        ax.figure.savefig(plot, dpi=90)
    print(hardware())
    print_table(["CNN", "radius", "certified accuracy", "accuracy under PGD", "bound on the error under attack"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
