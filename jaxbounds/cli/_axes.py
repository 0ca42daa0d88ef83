"""Which axes of a checkpoint's arrays are a matrix's: by the user's word, by a model, or by what the files say.

- `--axes` gives the input and then the output axes of the arrays that match. Each index of the other axes is a matrix.
  The last match decides, `=none` excludes, and an array that none matches is no matrix.
- With `format: pt` in a safetensors file, an array of four or more axes is a PyTorch kernel, whose outputs come first.
- A `config.json` beside it tells a stack of experts by their number, and attention's matrices by its heads and width.
"""

import dataclasses
import fnmatch
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxbounds._io import reading
from jaxbounds.checkpoints import metadata_of, split_name
from jaxbounds.network import Axes, Net, Stack, stack_of, stored_matrices

_SIDE = r"rest|-?\d+(?:,-?\d+)*"
_RULE = re.compile(rf"(?:(?P<pattern>.*)=)?(?:(?P<inputs>{_SIDE}):(?P<outputs>{_SIDE})|none)")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


class NoFigureError(Exception):
    """Why an array's matrices cannot be told."""


@dataclasses.dataclass(frozen=True)
class Source:
    """What a checkpoint says of itself, in its header and in a `config.json` beside it."""

    is_pytorch: bool
    config: Mapping[str, Any]

    @classmethod
    def of(cls, path: Path) -> "Source":
        file, config = path.parent / "config.json", {}
        if file.exists():
            with reading(file):
                config = json.loads(file.read_bytes())
        return cls(metadata_of(path).get("format") == "pt", config if isinstance(config, dict) else {})

    def stack(self, name: str, shape: tuple[int, ...]) -> Stack | None:
        long = [axis for axis, size in enumerate(shape) if size > 1]
        heads, width = self.config.get("num_attention_heads"), self.config.get("hidden_size")
        is_experts = len(shape) == 3 and shape[0] in map(self.config.get, _EXPERT_COUNTS)
        # Attention's heads are joined where they and their size make up the width, as the third axis does.
        split = [(0, 1), (1, 2)] if len(shape) == 3 and isinstance(width, int) and math.prod(shape) == width**2 else []
        joined = [pair for pair in split if shape[pair[0]] == heads and shape[2 - 2 * pair[0]] == width]
        axes: Any = None
        if len(shape) == 2:
            axes = Axes(0, 1)
        elif len(long) < 2:
            return None
        elif len(long) == 2 and (self.is_pytorch or shape[-1] > 1):
            axes = Axes(*long)
        elif is_experts != bool(joined):
            axes = Axes(1, 2) if is_experts else Axes(joined[0], 2 - 2 * joined[0][0])
        elif self.is_pytorch and len(shape) > 3 and shape[0] > 1:
            axes = Axes(range(1, len(shape)), 0)
        if axes is None:
            raise NoFigureError("its axes may be blocks, experts, heads or taps")
        return stack_of(name, shape, axes)


@dataclasses.dataclass(frozen=True)
class Rules:
    """What `--axes` says. The last rule that matches an array decides."""

    rules: tuple[re.Match[str], ...]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Rules":
        rules = {text: _RULE.fullmatch(text.replace(" ", "")) for text in texts}
        if bad := [text for text, rule in rules.items() if not rule or rule["inputs"] == rule["outputs"] == "rest"]:
            raise ValueError(
                f"--axes takes PATTERN=INPUTS:OUTPUTS or PATTERN=none, as in '*kernel=rest:-1' or '*query*=0:1,2', "
                f"not '{bad[0]}'"
            )
        return cls(tuple(filter(None, rules.values())))

    def require_matches(self, names: Sequence[str]) -> None:
        for rule in self.rules:
            if not any(_matches(rule, name) for name in names):
                raise ValueError(
                    f"--axes '{rule[0]}' matches no array; a pattern must match a whole path, such as '{names[0]}'"
                )

    def stack(self, name: str, shape: tuple[int, ...]) -> Stack | None:
        rule = next((rule for rule in reversed(self.rules) if _matches(rule, name)), None)
        if rule is None or rule["inputs"] is None:
            return None
        sides = [[] if side == "rest" else list(map(int, side.split(","))) for side in rule.group("inputs", "outputs")]
        rest = [axis for axis in range(len(shape)) if not {axis, axis - len(shape)} & {*sides[0], *sides[1]}]
        return stack_of(name, shape, Axes(*(side or rest for side in sides)))


def _matches(rule: re.Match[str], name: str) -> bool:
    pattern = rule["pattern"] or "*"
    spellings = name, name.removeprefix("params/"), name.replace("/", ".")
    return any(fnmatch.fnmatchcase(spelling, pattern) for spelling in spellings)


class Traced:
    """What a model says."""

    def __init__(self, net: Net) -> None:
        self._stacks = {_key(each.stack.path): each.stack for each in stored_matrices(net)}

    def stack(self, name: str, shape: tuple[int, ...]) -> Stack | None:
        stack = self._stacks.get(_key(name))
        if stack is not None and stack.shape != shape:
            raise NoFigureError(f"the model has the shape {stack.shape} there")
        return stack


def _key(path: str) -> str:
    return "/".join(split_name(path)).removeprefix("params/")
