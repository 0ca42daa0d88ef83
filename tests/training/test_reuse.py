"""A run that computes the same as an earlier one compiles nothing, and any other run gets its own program."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxbounds as jb
from jaxbounds import models, training
from jaxbounds.tracing import _reuse, compiled_for

X = np.random.default_rng(0).standard_normal((12, 2), np.float32)
Y = np.arange(12) % 3
ONE = np.ones((1, 1), np.float32)


class Looped(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer = nn.remat(nn.Dense)(3)
        return jax.lax.scan(lambda h, _: (nn.relu(h), None), layer(x), length=2)[0]


@pytest.mark.parametrize(
    "build",
    [lambda _: models.MLP((4,), 3), lambda _: Looped(), lambda seed: nnx.Linear(2, 3, rngs=nnx.Rngs(seed))],
    ids=["linen", "looped", "nnx"],
)
def test_a_second_run_of_the_same_shapes_compiles_nothing(build, no_compilation):
    first, second = build(0), build(1)
    training.train(first, optax.adam(1e-2), X, Y, steps=3, batch_size=4, target_loss=0.1)
    with no_compilation():
        options = {"steps": 5, "batch_size": 4, "target_loss": 0.2, "seed": 7, "checkpoint_steps": [1, 2]}
        training.train(second, optax.adam(3e-2), 2 * X, Y[::-1], **options)


def test_a_first_run_compiles_only_its_start_its_shuffle_and_its_step(caplog):
    x, y = np.ones((13, 7), np.float32), np.arange(13) % 5
    with jax.log_compiles():
        training.train(models.MLP((3,), 5), optax.adam(0.1), x, y, steps=3, batch_size=6, checkpoint_steps=[0, 1])
    assert caplog.text.count("Finished XLA compilation") == 3


def test_a_penalty_and_a_projection_that_are_made_anew_compile_nothing(no_compilation):
    initial = {"params": {"kernel": np.ones((2, 3), np.float32), "bias": np.zeros(3, np.float32)}}
    net = jb.trace(nn.Dense(3), initial, X)

    def train():
        optimizer = optax.chain(optax.sgd(0.1), training.spectral_projection(net, 1.0))
        training.train(nn.Dense(3), optimizer, X, Y, steps=2, penalty=training.schatten_penalty(net, 0.1))

    train()
    with no_compilation():
        train()


def test_quantized_training_and_its_bytes_compile_nothing_again(no_compilation):
    def trained(seed):
        optimizer = training.quantization_aware(optax.adam(0.1), 0.5, steps=3, seed=seed)
        return training.train(nn.Dense(3), optimizer, X, Y, steps=3).params

    net = jb.trace(nn.Dense(3), trained(0), X)
    with no_compilation():
        jb.compression.decode(net, jb.compression.encode(net, trained(1), step=0.5))


class Scaled(nn.Module):
    scale: object

    @nn.compact
    def __call__(self, x):
        return self.scale(x * self.param("w", nn.initializers.ones, (1, 1)))


def weight_after_a_step(scale=lambda out: out, rate=1.0, loss=lambda out, _: out, **options):
    """The weight starts at 1, and by default its gradient is 1."""
    run = training.train(Scaled(scale), optax.sgd(rate), ONE, [0], steps=1, loss=loss, **options)
    return run.params["params"]["w"].item()


def with_slope(slope):
    """The identity, with another derivative."""
    identity = jax.custom_jvp(lambda out: out)
    identity.defjvp(lambda primals, tangents: (identity(*primals), slope * tangents[0]))
    return identity


def from_host(value):
    return jax.pure_callback(lambda: np.float32(value), jax.ShapeDtypeStruct((), jnp.float32))


@pytest.mark.parametrize(
    "options",
    [
        lambda c: {"rate": c},
        lambda c: {"rate": lambda _: c},
        lambda c: {"scale": lambda out: c * out},
        lambda c: {"scale": lambda out: out ** int(c)},
        lambda c: {"scale": lambda out: out * np.full((1, 1), c, np.float32)},
        lambda c: {"scale": jax.jit(lambda out: out * np.full((1, 1), c, np.float32))},
        lambda c: {"scale": lambda out: jax.lax.cond(out.sum() > 0, lambda: c * out, lambda: out)},
        lambda c: {"scale": with_slope(c)},
        lambda c: {"scale": lambda out: out * from_host(c)},
        lambda c: {"loss": lambda out, _: out / (1 / c)},
        lambda c: {"penalty": lambda tree: (c - 1) * tree["params"]["w"].sum()},
    ],
)
def test_a_run_that_computes_something_else_is_not_given_an_old_program(options):
    assert [weight_after_a_step(**options(c)) for c in (2.0, 4.0, 2.0)] == [-1, -3, -1]


def test_one_function_is_read_again_when_what_it_closes_over_has_changed():
    factors, array = [2.0], ONE.copy()

    def loss(out, _):
        return factors[0] * array * out

    assert weight_after_a_step(loss=loss) == -1
    factors[0] = 3.0
    assert weight_after_a_step(loss=loss) == -2
    array *= 2
    assert weight_after_a_step(loss=loss) == -5


def test_a_state_may_change_its_type_in_the_first_steps():
    def apply(tree, count):
        count = jnp.int32(1) if count is None else count.astype(jnp.float32) + 0.5
        return count.astype(jnp.float32) * tree["params"]["w"].sum(), count

    options = {"loss": lambda out, _: 0 * out, "penalty": training.StatefulPenalty(lambda _: None, apply)}
    run = training.train(Scaled(lambda out: out), optax.sgd(1.0), ONE, [0], steps=4, **options)
    assert run.params["params"]["w"].item() == 1 - (1 + 1.5 + 2 + 2.5)


def test_only_the_latest_programs_are_kept():
    for power in range(2 * _reuse._MOST_PROGRAMS):
        compiled_for(lambda x, power=power: x**power, ONE)
    assert _reuse._jitted.cache_info().currsize == _reuse._MOST_PROGRAMS
