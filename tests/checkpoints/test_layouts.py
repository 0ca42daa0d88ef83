"""Checkpoints as other libraries lay them out."""

import json
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tensorstore as ts
from flax import nnx, serialization
from flax.training import checkpoints as flax_checkpoints

import jaxbounds as jb
from jaxbounds.checkpoints import find, load, run_and_step
from jaxbounds.cli._model import trace_model

X = np.eye(2, dtype=np.float32)
TREE = {"a": 2 * X, "b": 3 * X}


def model(params, x):
    return x @ params["a"] @ params["b"]


def save_shards(folder, pattern="model-{:05}-of-00002.safetensors", index=True):
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: pattern.format(number) for number, name in enumerate(TREE, 1)}
    for name, file in files.items():
        safetensors.numpy.save_file({name: TREE[name]}, folder / file)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return [folder / file for file in files.values()]


@pytest.mark.parametrize(
    ("pattern", "index"),
    [
        ("model-{:05}-of-00002.safetensors", True),
        ("model-{:05}-of-00002.safetensors", False),
        ("model-{:05}-of-000002.fp16.safetensors", False),
        ("part{}.safetensors", True),
    ],
)
def test_shards_are_one_checkpoint(tmp_path, pattern, index):
    shards = save_shards(tmp_path / "checkpoint-7", pattern, index)
    (whole,) = find(tmp_path)
    assert run_and_step(whole)[1] == 7 or "fp16" in pattern
    for path in (tmp_path, whole, *shards, tmp_path / "*/*.safetensors"):
        np.testing.assert_equal(load(path), TREE)
    net = jb.trace(model, TREE, X)
    table = jb.evaluate(net, shards, train=(X, [0, 1]), columns=[], progress=False)
    assert table.margin.tolist() == [6]
    shards[0].unlink()
    with pytest.raises(ValueError, match=f"lacks {shards[0].name}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": "../a.safetensors"}}', "in its own folder"),
        ('{"weight_map": {"c": "model-00001-of-00002.safetensors"}}', "shards lack c"),
        ('{"weight_map": {', "not valid JSON"),
        ("[]", "no weight_map"),
    ],
)
def test_a_bad_index_is_named(tmp_path, text, cause):
    save_shards(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path / "model.safetensors.index.json")


def test_orbax_items_of_several_kinds_under_a_step_prefix(tmp_path):
    items = {"rng": ocp.args.ArraySave(np.uint32([1, 2])), "meta": ocp.args.JsonSave({"lr": 1})}
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(step_prefix="mlp")) as manager:
        for step in (9, 10):
            state = ocp.args.StandardSave({"params": TREE, "ema_params": {"a": step * X, "b": X}})
            manager.save(step, args=ocp.args.Composite(state=state, **items))
    assert [run_and_step(path) for path in find(tmp_path)] == [(str(tmp_path / "mlp"), step) for step in (9, 10)]
    np.testing.assert_equal(load(tmp_path), {"params": TREE})
    np.testing.assert_equal(load(tmp_path, like=TREE, subtree="ema_params"), {"a": 10 * X, "b": X})
    np.testing.assert_equal(load(tmp_path / "mlp_9/rng"), [1, 2])


def test_flax_with_a_prefix(tmp_path):
    for step in (9, 10):
        flax_checkpoints.save_checkpoint(tmp_path, {"a": step * X}, step, prefix="lr0.1_", keep=2)
    assert [run_and_step(path)[1] for path in find(tmp_path)] == [9, 10]
    np.testing.assert_equal(load(tmp_path), {"a": 10 * X})


@pytest.mark.parametrize("place", ["10", "10/default", "10/state", "mlp_10"])
@pytest.mark.parametrize("aggregated", [False, True])
def test_orbax_from_before_its_metadata(tmp_path, place, aggregated):
    """Orbax 0.2.6 wrote the tree as msgpack, with each array either inside it or in a Zarr folder beside it."""
    folder = tmp_path / place
    folder.mkdir(parents=True)
    placeholders = msgpack.packb({name: f"PLACEHOLDER://{name}" for name in TREE})
    (folder / "checkpoint").write_bytes(serialization.to_bytes(TREE) if aggregated else placeholders)
    for name in () if aggregated else TREE:
        spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder / name)}}
        ts.open(spec, create=True, dtype=ts.float32, shape=(2, 2)).result().write(TREE[name]).result()
    assert [run_and_step(path)[1] for path in find(tmp_path)] == [10]
    np.testing.assert_equal(load(tmp_path, like=TREE), TREE)


@pytest.mark.parametrize("stamped", [False, True])
def test_a_save_that_is_not_committed_is_passed_over(tmp_path, stamped):
    options = ocp.CheckpointManagerOptions(temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"a": step * X}))
    for file in tmp_path.glob("2/commit_success.txt" if stamped else "2/**/commit_success.txt"):
        file.unlink()
    if not stamped:
        (tmp_path / "2/_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
        with pytest.raises(ValueError, match="has not committed"):
            load(tmp_path / "2")
    assert find(tmp_path) == find(tmp_path / "*") == [tmp_path / "1"]


STATISTICS = {"bn": {"mean": np.float32([1, 2])}}


@pytest.mark.parametrize(
    "state",
    [
        {"params": TREE, "batch_stats": STATISTICS, "ema_params": {"a": X, "b": X}},
        {"params": {"params": TREE, "batch_stats": STATISTICS}, "ema_params": {"params": {"a": X, "b": X}}},
        {"params": TREE, "model_state": {"batch_stats": STATISTICS}, "ema_params": {"a": X, "b": X}},
        {"batch_stats": {"bn": {"mean": np.zeros(2)}}, "ema_batch_stats": STATISTICS, "ema_params": {"a": X, "b": X}},
    ],
)
def test_statistics_are_taken_from_beside_a_subtree(tmp_path, state):
    path, expected = tmp_path / "s.msgpack", {"params": {"a": X, "b": X}, "batch_stats": STATISTICS}
    path.write_bytes(serialization.to_bytes(state))
    np.testing.assert_equal(load(path, like=expected, subtree="ema_params"), expected)

    def centred(variables, x):
        return model(variables["params"], x - variables["batch_stats"]["bn"]["mean"][None])

    np.testing.assert_equal(trace_model(centred, [path], X, {}, "ema_params")[1], expected)


def test_nnx_statistics_come_from_the_model_but_no_weight_does(tmp_path):
    whole = {**TREE, **STATISTICS}
    path = tmp_path / "s.msgpack"
    path.write_bytes(serialization.to_bytes({"model": whole, "ema": {"a": X, "b": X}, "part": {"a": X}}))
    np.testing.assert_equal(load(path, like=whole, subtree="ema"), {"a": X, "b": X, **STATISTICS})
    with pytest.raises(ValueError, match="lacks b"):
        load(path, like=whole, subtree="part")


def test_a_replicated_checkpoint_gives_one_copy(tmp_path):
    path, copies = tmp_path / "s.npz", {name: np.stack([leaf] * 3) for name, leaf in TREE.items()}
    np.savez(path, step=[5] * 3, **{f"params/{name}": leaf for name, leaf in copies.items()})
    np.testing.assert_equal(load(path, like=TREE), TREE)
    np.testing.assert_equal(trace_model(model, [path], X, {})[1], TREE)
    np.savez(path, a=copies["a"], b=np.stack([X, X, 2 * X]))
    with pytest.raises(ValueError, match=r"pmap.*copies of 'b' differ"):
        load(path, like=TREE)


def test_other_formats_are_named_with_the_way(tmp_path):
    files = {name: tmp_path / name.partition(".")[2] / name for name in ("m.eqx", "m.keras", "m.weights.h5")}
    for path in files.values():
        path.parent.mkdir()
    eqx.tree_serialise_leaves(files["m.eqx"], TREE)
    files["m.weights.h5"].write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    with zipfile.ZipFile(files["m.keras"], "w") as archive:
        for name in ("metadata.json", "config.json", "model.weights.h5"):
            archive.writestr(name, "{}")
    ways = ("Equinox.*tree_deserialise_leaves", "Keras archive.*load_weights", "HDF5.*load_weights")
    for path, way in zip(files.values(), ways, strict=True):
        for given in (path, path.parent):
            with pytest.raises(ValueError, match=way):
                load(given)


def test_no_leaf_is_dropped_for_its_name(tmp_path):
    leaves = {"step": np.array(3), "w": X, "b": np.ones(2), "time_bias": np.ones(2)}
    np.savez(tmp_path / "flat.npz", **leaves)
    np.testing.assert_equal(load(tmp_path / "flat.npz"), leaves)
    rngs = nnx.Rngs(0)
    module = nnx.Module()
    for name in ("q", "v", "m", "mu"):
        setattr(module, name, nnx.Linear(2, 2, rngs=rngs))
    layers = jax.device_get(nnx.to_pure_dict(nnx.state(module)))
    ocp.PyTreeCheckpointer().save(tmp_path / "nnx", {"model": nnx.state(module), "step": 3})
    np.testing.assert_equal(load(tmp_path / "nnx"), layers)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("kind", ["npz", "msgpack", "orbax"])
def test_float8_is_kept(tmp_path, dtype, kind):
    tree, path = {"w": np.array([[1.5, -2]], dtype), "b": np.ones(2)}, tmp_path / f"s.{kind}"
    if kind == "npz":
        np.savez(path, **tree)
    elif kind == "msgpack":
        path.write_bytes(serialization.to_bytes(tree))
    else:
        ocp.PyTreeCheckpointer().save(path, tree)
    assert load(path)["w"].tobytes() == tree["w"].tobytes()
    assert load(path, like=tree)["w"].astype(float).tolist() == [[1.5, -2]]
