"""Labels, batches and padding, at every door that takes data."""

import functools
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxbounds as jb
from jaxbounds import bounds, compression, training
from tests.nets import each_way, lenient

T, V = 6, 8
RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(1, V, size=(2, 12, T), dtype=np.int32)
RIGHT = np.arange(T)[None] < RNG.integers(1, T + 1, size=(12, 1))
LEFT = RIGHT[:, ::-1]


class Attending(nn.Module):
    """One block, with a mask in each of the ways that people apply one."""

    way: str
    causal: bool = False
    pooled: bool = False

    @nn.compact
    def __call__(self, tokens, shown):
        shown = tokens != 0 if self.way == "from tokens" else shown > 0
        allowed = shown[:, None] & (shown[:, :, None] if self.way == "queries too" else True)
        allowed &= jnp.tri(T, dtype=bool) | (not self.causal)
        h = nn.Embed(V, 4, name="embed")(tokens)
        q, k, v = (nn.Dense(4, name=name)(h) for name in "qkv")
        scores = q @ k.mT
        scores = scores - 1e9 * (1.0 - allowed) if self.way == "added" else jnp.where(allowed, scores, -1e30)
        h = nn.relu(nn.Dense(3, name="mlp")(h + nn.softmax(scores) @ v)) + 0.1
        return nn.Dense(V, name="head")(jnp.where(shown[..., None], h, -1e9).max(1) if self.pooled else h)


@functools.cache
def traced(*settings, **options):
    model = Attending(*settings)
    with lenient():
        params = model.init(jax.random.key(0), TOKENS, RIGHT)
    return model, jb.trace(model, params, (TOKENS, RIGHT), **options), params


def read_by_values(params, tokens, counted):
    """By hand, the norm of what the value layer reads at these positions."""
    return np.linalg.norm(np.float64(params["params"]["embed"]["embedding"])[tokens[counted]])


def _doors(model, net, params, x, y):
    posterior = {"mean": params, "scale": jax.tree.map(lambda w: w * 0 + 0.1, params)}
    return {
        "observe": lambda: jb.observe(net, params, x, y),
        "evaluate": lambda: jb.evaluate(net, params, test=(x, y), columns=[], progress=False),
        "compression": lambda: bounds.compression(net, compression.encode(net, params, step=1.0), x, y),
        "compress": lambda: compression.compress(net, params, x, y, trials=1, progress=False),
        "pac_bayes": lambda: bounds.pac_bayes(net, posterior, x, y, draws=2),
        "train_posterior": lambda: training.train_posterior(net, params, x, y, steps=1, progress=False),
        "certify": lambda: training.certify(model, x, y, steps=1, progress=False),
        "train": lambda: training.train(model, optax.sgd(0.1), x, y, steps=1),
        "curvature": lambda: jb.curvature.fisher_rao(net, params, x, y),
        "curve": lambda: jb.truncation_curve(net, params, x, y, progress=False),
    }


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(np.where(RIGHT, TOKENS, -100), "not shifted"), (np.where(RIGHT, LABELS, 0), "padding would count")],
    ids=["unshifted", "padded with 0"],
)
def test_every_door_refuses_labels_that_flatter(labels, cause):
    model, net, params = traced("keys", True)
    x = TOKENS, RIGHT
    with lenient():
        for door in _doors(model, net, params, x, labels).values():
            with pytest.raises(ValueError, match=cause):
                door()
        with pytest.raises(ValueError, match=cause):
            jax.jit(lambda params: jb.observe(net, params, x, labels))(params)
        assert jax.jit(jb.observe)(net, params, x, labels).status == jb.Status.BAD_LABEL
        wrong, counted = model.apply(params, *x).argmax(-1) != labels, labels != -100
        assert training.train(model, optax.sgd(0.1), x, labels, steps=1, trust_labels=True).steps == 1
    vouched = jb.observe(traced("keys", True, trust_labels=True)[1], params, x, labels)
    assert vouched.error == pytest.approx(np.mean((np.asarray(wrong) & counted).sum(1) / counted.sum(1)))


@pytest.mark.parametrize("mask", [RIGHT, LEFT], ids=["right", "left"])
@pytest.mark.parametrize(
    "settings", [("keys",), ("keys", True), ("added", True), ("queries too",), ("from tokens",)], ids=str
)
def test_padding_is_found_however_it_is_masked(settings, mask):
    model, net, params = traced(*settings)
    x, other = (np.where(mask, TOKENS, 0), mask), jax.tree.map(lambda w: w[::-1], params)
    with pytest.raises(ValueError, match="padding would count"):
        jb.observe(net, params, x, LABELS)
    for y in (np.where(mask, LABELS, -100), None):
        norms = dict(zip(net.layer_names, jb.observe(net, params, x, y).activation_norms, strict=True))
        assert norms["v"] == pytest.approx(read_by_values(params, TOKENS, mask), rel=1e-5)
        assert norms["embed"] == pytest.approx(mask.sum() ** 0.5, rel=1e-5)
    with lenient():
        differs = np.asarray(model.apply(params, *x).argmax(-1) != model.apply(other, *x).argmax(-1))
    assert jb.disagreement(net, params, other, x).value == pytest.approx(np.mean((differs & mask).sum(1) / mask.sum(1)))


@each_way
def test_a_prompt_is_no_padding_but_what_follows_the_last_label_is(way):
    model, everything = jb.models.Transformer(8, 4, 2, vocabulary=V, length=T), np.ones_like(RIGHT)
    with lenient():
        params = model.init(jax.random.key(0), TOKENS)
    net = jb.trace(model, params, TOKENS)
    whole = way(jb.observe, net, params, TOKENS, LABELS)
    prompted = way(jb.observe, net, params, TOKENS, np.where(np.arange(T) < 4, -100, LABELS))
    np.testing.assert_allclose(prompted.activation_norms, whole.activation_norms, rtol=1e-5)
    short = jb.observe(jb.trace(model, params, TOKENS[:, :3]), params, TOKENS[:, :3], LABELS[:, :3], gains=True)
    padded = way(jb.observe, net, params, TOKENS, np.where(everything & (np.arange(T) < 3), LABELS, -100), gains=True)
    for name in ("activation_norms", "patch_norms", "input_norm"):
        np.testing.assert_allclose(getattr(padded, name), getattr(short, name), rtol=1e-4)
    np.testing.assert_allclose(*(jb.extend.measured_gains(each).reads for each in (padded, short)), atol=1e-4)


def test_a_classifiers_padding_stays_out_of_its_norms_and_its_cuts():
    _, net, params = traced("keys", False, True)
    sample = jb.observe(net, params, (TOKENS, RIGHT), LABELS[:, 0])
    assert sample.activation_norms[net.layer_names.index("v")] == pytest.approx(read_by_values(params, TOKENS, RIGHT))
    rows, kernel = np.float64(params["params"]["embed"]["embedding"])[TOKENS[RIGHT]], params["params"]["v"]["kernel"]
    best = np.linalg.svd(rows @ kernel)[2][:2]
    cut = jb.truncate(net, params, rank={"v": 2}, inputs=(TOKENS, RIGHT))["params"]["v"]["kernel"]
    np.testing.assert_allclose(cut, np.float64(kernel) @ best.T @ best, atol=1e-4)


def test_a_masked_language_model_needs_no_option():
    model, net, params = traced("keys")
    hidden = RIGHT & (RNG.random(RIGHT.shape) < 0.5)
    x, y = (np.where(hidden & (RNG.random(RIGHT.shape) < 0.9), 0, TOKENS), RIGHT), np.where(hidden, TOKENS, -100)
    sample = jb.observe(net, params, x, y).check()
    expected = read_by_values(params, x[0], RIGHT & hidden.any(1, keepdims=True))
    assert sample.activation_norms[net.layer_names.index("v")] == pytest.approx(expected, rel=1e-5)
    # Or the hidden positions are masked in the attention, and are the only ones with a label.
    shown = np.broadcast_to(np.arange(T) < 3, RIGHT.shape)
    assert jb.observe(net, params, (0 * TOKENS, shown), np.where(shown, -100, LABELS)).status == 0
    with lenient():
        assert training.train(model, optax.sgd(0.1), x, y, steps=1).steps == 1


def test_masks_that_hide_no_output_are_not_taken_for_padding():
    def translator(p, x):
        source, shown, target = x
        memory, h = p["table"][source] @ p["memory"], p["table"][target] @ p["own"]
        weights = jax.nn.softmax(jnp.where(shown[:, None], h @ memory.mT, -1e30))
        return (h + weights @ memory) @ p["head"]

    def with_segments(p, x):
        h = p["table"][x[0]] + x[1][..., None] * p["own"][0]
        return (h + x[1][..., None] * (h @ p["own"])) @ p["head"]

    shapes = {"table": (V, 4), "memory": (4, 4), "own": (4, 4), "head": (4, V)}
    params = {name: np.float32(RNG.normal(size=shape)) for name, shape in shapes.items()}
    x = TOKENS, RIGHT, TOKENS[::-1]
    net = jb.trace(translator, params, x)
    norms = dict(zip(net.layer_names, jb.observe(net, params, x, LABELS).check().activation_norms, strict=True))
    assert norms["memory"] == pytest.approx(np.linalg.norm(params["table"][TOKENS[RIGHT]]), rel=1e-5)
    assert norms["own"] == pytest.approx(np.linalg.norm(params["table"][TOKENS]), rel=1e-5)
    assert jb.observe(jb.trace(with_segments, params, x[:2]), params, x[:2], LABELS).status == 0


def test_a_loss_may_not_read_padding_nor_labels_repeat_one_hot_tokens():
    def loss(logits, labels):
        return training.cross_entropy(logits, labels)

    _, net, params = traced("keys")
    with pytest.raises(ValueError, match="the loss reads outputs"):
        jb.observe(net, params, (TOKENS, RIGHT), LABELS, loss=loss)
    sample = jb.observe(net, params, (TOKENS, RIGHT), np.where(RIGHT, LABELS, -100), loss=loss).check()
    assert sample.activation_norms[net.layer_names.index("v")] == pytest.approx(read_by_values(params, TOKENS, RIGHT))
    w, x = np.eye(V, dtype=np.float32), np.eye(V, dtype=np.float32)[TOKENS]
    net = jb.trace(lambda w, x: x @ w, w, x)
    with pytest.raises(ValueError, match="not shifted"):
        jb.observe(net, w, x, TOKENS)
    assert jax.jit(functools.partial(jb.observe, loss=loss))(net, w, x, TOKENS).status == jb.Status.BAD_LABEL


def _linear(inputs=3, outputs=2):
    params, x = {"w": np.float32(RNG.normal(size=(inputs, outputs)))}, np.float32(RNG.normal(size=(12, inputs)))
    return jb.trace(lambda p, x: x @ p["w"], params, x), params, x


def test_no_member_of_a_batch_is_dropped(tmp_path):
    (net, params, x), y, mask = _linear(), np.arange(12) % 2, np.ones(12, int)
    for batch in [(x, mask, y), [(x, mask, y)] * 2, {"x": x, "y": y, "mask": mask}]:
        with pytest.raises(ValueError, match="None is dropped"):
            jb.evaluate(net, params, train=batch, progress=False)
    named = jb.evaluate(net, params, train={"x": x, "y": y, "file": ["a.png"] * 12}, columns=[], progress=False)
    assert named["train_error"][0] == np.mean((x @ params["w"]).argmax(1) != y)
    np.savez(tmp_path / "data.npz", x=x, y=y, mask=mask, class_names=np.array(["a", "b"]))
    with pytest.raises(ValueError, match="also has mask"):
        jb.datasets.load_npz(tmp_path / "data.npz")
    assert list(jb.datasets.load_npz(tmp_path / "data.npz", inputs=["x"])[0].x) == ["x"]


def absolute(outputs, targets):
    with lenient():
        return abs(outputs[:, 0] - targets)


@pytest.mark.parametrize("target", [3 * 10**9, 2**32, -(2**40)])
def test_whole_numbers_do_not_wrap(target):
    (net, params, x), y = _linear(outputs=1), np.full(12, target)
    assert jb.observe(net, params, x, y, loss=absolute).loss == pytest.approx(abs(target), rel=1e-6)
    table = jb.evaluate(net, params, train=(x, y), loss=absolute, columns=[], progress=False)
    assert table["train_loss"][0] == pytest.approx(abs(target), rel=1e-6)
    data = compression.encode(net, params, step=1.0)
    assert float(bounds.compression(net, data, x, y, loss=absolute, loss_range=(0, 2**41))) > abs(target)
    run = training.train(nn.Dense(1, use_bias=False), optax.sgd(0.0), x, y, steps=1, loss=absolute)
    assert run.losses[0] == pytest.approx(abs(target), rel=1e-6)
    with pytest.raises(ValueError, match="beyond 32 bits"):
        jb.observe(net, params, np.full((12, 3), target), None)


def test_training_refuses_a_loss_that_broadcasts_as_observe_does():
    def squared_error(outputs, targets):
        return ((outputs - targets) ** 2).mean(-1)

    net, params, x = _linear(outputs=1)
    train = functools.partial(training.train, nn.Dense(1), optax.sgd(0.3), x, steps=300)
    with lenient():
        for call in (train, functools.partial(jb.observe, net, params, x)):
            with pytest.raises(ValueError, match="each output is compared with every target"):
                call(x[:, 0], loss=squared_error)
        assert train(x[:, :1], loss=squared_error).losses[-1] < 1e-5
        assert train(x[:, 0], loss=lambda out, y: jnp.sqrt(jnp.mean((out[:, 0] - y) ** 2))).steps == 300


def test_whole_targets_of_a_loss_are_classes_only_if_the_user_says_so():
    (net, params, x), ratings = _linear(outputs=9), 1 + np.arange(12) % 5
    options = {"train": (x, ratings), "test": (x[::-1] + 1, ratings), "loss": absolute, "progress": False}
    assert jb.evaluate(net, params, columns=[], **options)[["train_error", "test_error"]].isna().all(axis=None)
    error = np.mean((x @ params["w"]).argmax(1) != ratings)
    assert jb.evaluate(net, params, columns=[], classes=True, **options)["train_error"][0] == pytest.approx(error)
    assert jb.observe(net, params, x, ratings, loss=absolute, classes=True).error == pytest.approx(error)


class Tensor:
    """What matters of PyTorch's, which is too large to install for a test."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, *_, **__):
        if self.array.dtype == jnp.bfloat16:
            raise TypeError("Got unsupported ScalarType BFloat16")
        return self.array

    detach = cpu = lambda self: self
    is_floating_point = lambda self: jnp.issubdtype(self.array.dtype, jnp.floating)  # noqa: E731
    element_size = lambda self: self.array.itemsize  # noqa: E731
    float = lambda self: Tensor(self.array.astype(np.float32))  # noqa: E731


def test_tensors_in_bfloat16_are_data():
    (net, params, x), y = _linear(), np.eye(2, dtype=jnp.bfloat16)[np.arange(12) % 2]
    x = x.astype(jnp.bfloat16)
    error = np.mean((np.float32(x) @ params["w"]).argmax(1) != np.arange(12) % 2)
    assert jb.observe(net, params, Tensor(x), Tensor(y)).error == pytest.approx(error)
    table = jb.evaluate(net, params, train=[(Tensor(x), Tensor(y))] * 3, columns=[], progress=False)
    assert table["train_error"][0] == pytest.approx(error)


def test_pac_bayes_keeps_no_prediction_of_long_sequences(monkeypatch):
    monkeypatch.setattr("jaxbounds.margins._predictions._BLOCK_ENTRIES", 2**18)
    tokens, params = RNG.integers(2, size=(100, 500), dtype=np.int32), {"table": np.eye(2, dtype=np.float32)}
    net = jb.trace(lambda p, x: p["table"][x], params, tokens)
    posterior = {"mean": params, "scale": {"table": np.full((2, 2), 0.01, np.float32)}}
    tracemalloc.start()
    found = bounds.pac_bayes(net, posterior, tokens, 1 - tokens, draws=500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.empirical_risk == 1 and peak < 500 * 16 * 500 * 4
