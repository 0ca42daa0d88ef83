import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxbounds as jb
from jaxbounds import models, training
from tests.nets import mlp, random_params

X = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
Y = np.arange(12) % 3
PARAMS = random_params(0, (4, 6, 3))
NET = jb.trace(mlp, PARAMS, X)
MATRICES = [layer["w"].astype(np.float64) for layer in PARAMS]
CONV = nn.Conv(2, (3, 3), strides=2, use_bias=False)
CONV_PARAMS = {"params": {"kernel": np.random.default_rng(1).normal(size=(3, 3, 2, 2)).astype(np.float32)}}
CONV_NET = jb.trace(lambda p, x: CONV.apply(p, x).reshape(len(x), -1), CONV_PARAMS, np.ones((1, 4, 4, 2), "f4"))


def conv_norm(kernel):
    """Of the written-out operator: SAME padding at stride 2 adds one row and column, at the end."""
    basis = np.pad(np.eye(32).reshape(32, 4, 4, 2), ((0, 0), (0, 1), (0, 1), (0, 0)))
    outputs = [np.einsum("nhwi,hwio->no", basis[:, r : r + 3, c : c + 3], kernel) for r in (0, 2) for c in (0, 2)]
    return np.linalg.norm(np.concatenate(outputs, 1), 2)


def differences(function, w):
    steps = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    return np.array([function(w + step) - function(w - step) for step in steps]).reshape(w.shape) / 2e-6


def assert_matches(value, gradient, by_hand, atol):
    first, second = MATRICES
    assert value == pytest.approx(by_hand(first, second), rel=1e-3)
    np.testing.assert_allclose(gradient[0]["w"], differences(lambda w: by_hand(w, second), first), atol=atol)
    np.testing.assert_allclose(gradient[1]["w"], differences(lambda w: by_hand(first, w), second), atol=atol)


def test_schatten_penalty_matches_numpy_and_is_flat_at_zero():
    def by_hand(*matrices):
        return 2 * sum(((np.linalg.svdvals(w) ** 2 + 0.01) ** 0.25 - 0.1**0.5).sum() for w in matrices)

    penalty = jax.jit(jax.value_and_grad(training.schatten_penalty(NET, 2.0, p=0.5, smoothing=0.1)))
    assert_matches(*penalty(PARAMS), by_hand, 1e-4)
    assert not any(leaf.any() for leaf in jax.tree.leaves(penalty(jax.tree.map(np.zeros_like, PARAMS))))


def test_path_norm_penalty_matches_numpy():
    def by_hand(first, second):
        squares = ((first**2).sum(0) + PARAMS[0]["b"] ** 2) @ second**2 + PARAMS[1]["b"] ** 2
        return 2 * np.log1p(np.sqrt(squares.sum()))

    assert_matches(*jax.jit(jax.value_and_grad(training.path_norm_penalty(NET, 2.0)))(PARAMS), by_hand, 1e-4)


def test_spectral_complexity_penalty_follows_the_weights_away_from_the_start():
    start = random_params(1, (4, 6, 3))

    def by_hand(*matrices):
        norms = np.array([np.linalg.norm(w, 2) for w in matrices])
        moved = np.array([np.linalg.norm(w - w0["w"], axis=0).sum() for w, w0 in zip(matrices, start, strict=True)])
        return 2 * np.log1p(norms.prod() * ((moved / norms) ** (2 / 3)).sum() ** 1.5)

    penalty = training.spectral_complexity_penalty(NET, 2.0, reference="initial")
    step = jax.jit(jax.value_and_grad(penalty.apply, has_aux=True))
    (value, state), gradient = step(start, penalty.init(start))
    assert value == 0 and not any(leaf.any() for leaf in jax.tree.leaves(gradient))
    for _ in range(60):
        (value, state), gradient = step(PARAMS, state)
    assert_matches(value, gradient, by_hand, 5e-3)


def test_spectral_penalty_of_a_convolution_is_of_the_operator_and_survives_a_zero_kernel():
    penalty, kernel = training.spectral_penalty(CONV_NET, 0.5), CONV_PARAMS["params"]["kernel"].astype(np.float64)
    step = jax.jit(jax.value_and_grad(penalty.apply, has_aux=True))
    state = penalty.init(CONV_PARAMS)
    assert step(CONV_PARAMS, state)[0][0] == pytest.approx(conv_norm(kernel) ** 2 / 2, rel=1e-3)
    (value, state), gradient = step(jax.tree.map(np.zeros_like, CONV_PARAMS), state)
    assert value == 0 and not gradient["params"]["kernel"].any()
    for _ in range(100):
        (_, state), gradient = step(CONV_PARAMS, state)
    expected = differences(lambda k: conv_norm(k) ** 2 / 2, kernel)
    np.testing.assert_allclose(gradient["params"]["kernel"], expected, atol=0.02)


def test_train_carries_each_seeds_vectors():
    model = nn.Dense(3, use_bias=False)
    net = jb.trace(model, jax.eval_shape(model.init, jax.random.key(0), X), X)
    penalty = training.spectral_penalty(net, 1.0)
    run = training.train(model, optax.sgd(0.1), X, Y, steps=8, penalty=penalty, seed=[0, 1])
    params = jax.tree.map(lambda leaf: leaf[1], run.initial)

    @jax.jit
    def step(params, state):
        def objective(params):
            value, moved = penalty.apply(params, state)
            return training.cross_entropy(model.apply(params, X), Y).mean() + value, moved

        gradient, state = jax.grad(objective, has_aux=True)(params)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient), state

    state = penalty.init(params)
    for _ in range(8):
        params, state = step(params, state)
    np.testing.assert_allclose(run.params["params"]["kernel"][1], params["params"]["kernel"], atol=1e-3)


def test_projection_clips_singular_values_and_leaves_the_rest():
    optimizer = optax.chain(optax.sgd(1.0), training.spectral_projection(NET, [2.0, 100.0], method="clip"))
    gradient = jax.tree.map(lambda leaf: -leaf, PARAMS)
    updates, _ = optimizer.update(gradient, optimizer.init(PARAMS), PARAMS)
    left, values, right = np.linalg.svd(2 * MATRICES[0], full_matrices=False)
    assert values[0] > 2 > values[-1]
    np.testing.assert_allclose(MATRICES[0] + updates[0]["w"], left * values.clip(0, 1.996) @ right, atol=1e-5)
    np.testing.assert_array_equal(updates[1]["w"], PARAMS[1]["w"])
    np.testing.assert_array_equal(updates[0]["b"], PARAMS[0]["b"])
    # The Gram matrix of this one loses its small singular values, so only the check keeps the limit.
    huge = [PARAMS[0] | {"w": PARAMS[0]["w"] + 1e5}, PARAMS[1]]
    assert np.linalg.norm(np.float64(training.limit_spectral_norms(NET, huge, [2.0, 100.0])[0]["w"]), 2) <= 2


def test_a_convolution_is_scaled_within_its_limit():
    kernel = training.limit_spectral_norms(CONV_NET, CONV_PARAMS, 1.0)["params"]["kernel"]
    assert 0.95 < conv_norm(np.float64(kernel)) <= 1
    assert np.ptp(kernel / CONV_PARAMS["params"]["kernel"]) < 1e-6


def test_a_tied_matrix_meets_the_limit_of_each_use():
    params = {"w": np.diag(np.float32([4, 1]))}
    net = jb.trace(lambda p, x: jnp.tanh(x @ (2 * p["w"])) @ p["w"], params, X[:, :2])
    np.testing.assert_allclose(training.limit_spectral_norms(net, params, 2)["w"], np.diag([1, 0.25]), atol=1e-3)


def test_projection_refuses_batch_statistics():
    model = nn.Sequential([nn.Dense(3), nn.BatchNorm(use_running_average=True)])
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    with pytest.raises(jb.UnsupportedError, match="batch_stats"):
        training.spectral_projection(jb.trace(model, variables, X), 1.0).init({"params": variables["params"]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: training.spectral_penalty(models.MLP(), 1.0), "result of trace"),
        (lambda: training.spectral_penalty(NET, -1.0), "strength"),
        (lambda: training.spectral_penalty(NET, 1.0, iterations=0), "iterations"),
        (lambda: training.schatten_penalty(NET, 1.0, smoothing=0), "smoothing"),
        (lambda: training.spectral_projection(NET, [1.0]), "each of the 2 layers"),
        (lambda: training.spectral_projection(NET, {"other": 1.0}), "the layers are"),
        (lambda: training.spectral_projection(NET, 0.0), "positive"),
        (lambda: training.spectral_projection(NET, 1.0).update(PARAMS, ()), "needs the parameters"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_saved_checkpoints_are_found_by_run_and_step(tmp_path):
    def model(rngs):
        return nnx.Linear(4, 3, rngs=rngs)

    options = {"steps": 2, "seed": [3, 10], "checkpoint_folder": tmp_path}
    run = training.train(model, optax.sgd(0.5), X, Y, **options)
    paths = jb.checkpoints.find(tmp_path)
    assert [f"{p.parent.name}/{p.name}" for p in paths] == [f"seed_{s}/step_{t}" for s in (3, 10) for t in (0, 2)]
    assert (run.checkpoints, run.checkpoint_steps.tolist()) == (None, [0, 2])
    like = nnx.state(model(nnx.Rngs(0)))
    for path, tree in zip(paths[2:], (run.initial, run.params), strict=True):
        np.testing.assert_array_equal(jb.checkpoints.load(path, like=like)["kernel"][...], tree["kernel"][...][1])
    with pytest.raises(ValueError, match="in use"):
        training.train(model, optax.sgd(0.5), X, Y, **options)
