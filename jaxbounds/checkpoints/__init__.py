"""Checkpoints on disk: Orbax, Flax msgpack, safetensors and npz. Nothing is ever unpickled."""

from jaxbounds.checkpoints._factored import load_factored
from jaxbounds.checkpoints._find import find, find_all, last_step, weights_in
from jaxbounds.checkpoints._keys import split_name
from jaxbounds.checkpoints._load import is_random_key, lazy_leaves, load, nested, read_leaf, shaped_like
from jaxbounds.checkpoints._match import locate
from jaxbounds.checkpoints._read import metadata_of, read_leaves, typed
from jaxbounds.checkpoints._state import model_leaves
from jaxbounds.checkpoints._steps import run_and_step
from jaxbounds.checkpoints._subtree import subtree_leaves

__all__ = ["find", "load", "load_factored"]
