"""`jaxbounds factorize`."""

import math
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

import jaxbounds as jb
from jaxbounds._io import MAX_BYTES, reading
from jaxbounds.checkpoints import last_step, lazy_leaves, weights_in
from jaxbounds.cli._data import Samples, Subtree, json_object, load_loss, read_samples
from jaxbounds.cli._model import load_model, trace_model
from jaxbounds.cli._output import output_option, plain_console
from jaxbounds.edits import factored_path
from jaxbounds.sweeps import read_data


def _windows(text: Path, folder: Path, length: int, tokens: int) -> Samples:
    """Windows that are spread evenly over a text. Each fourth is kept out of the guide, to measure the loss."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ValueError("to read a text, run: pip install tokenizers. Or give the tokens in an npz file") from None
    with reading(folder / "tokenizer.json"):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    with reading(text):
        if "\0" in (content := text.read_text("utf-8-sig")):
            raise ValueError("it is not text in UTF-8; save it as UTF-8")
    ids = np.array(tokenizer.encode(content.strip(), add_special_tokens=False).ids, np.int32)
    rows = ids[: len(ids) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    if len(rows) < 4:
        raise ValueError(f"{text} has {len(ids)} tokens, too few for four windows; give more, or a smaller --length")
    count = min(len(rows), max(4, math.ceil(tokens / length) * 4 // 3))
    rows, is_held = rows[np.linspace(0, len(rows) - 1, count).astype(int)], np.arange(count) % 4 == 3
    guide, held = ((part[:, :-1], part[:, 1:]) for part in (rows[~is_held], rows[is_held]))
    return Samples(guide[0][:1], guide, held)


def factorize(
    model: Annotated[str, typer.Argument(help="A Hugging Face folder; or file.py:object, as for evaluate.")],
    data: Annotated[
        Path, typer.Argument(help="An npz file, as for evaluate; or a text, for a folder with a tokenizer.")
    ],
    checkpoint: Annotated[str | None, typer.Argument(help="The weights, unless MODEL is a folder.")] = None,
    *,
    budget: Annotated[float, typer.Option(help="The share of their parameters that the cut layers keep, or a count.")],
    output: Annotated[Path, output_option("The file of factors.")] = Path("factors.safetensors"),
    layers: Annotated[list[str] | None, typer.Option(help="Cut only these: a kind or a pattern, as '*block*'.")] = None,
    test: Annotated[Path | None, typer.Option(help="An npz file on which to measure the loss.")] = None,
    loss: Annotated[str | None, typer.Option(help="For regression: mse, mae, or file.py:function.")] = None,
    length: Annotated[int, typer.Option(min=2, help="For a text: the tokens in a window.")] = 256,
    tokens: Annotated[int, typer.Option(min=1, help="For a text: how many tokens guide the cut.")] = 8192,
    subtree: Subtree = None,
    model_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Arguments for building the model.")] = "{}",
    call_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Arguments for calling the model.")] = "{}",
    divide_by: Annotated[float | None, typer.Option(help="Divide the inputs, as by 255 for raw images.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Cut a model to a budget of parameters at the least loss, and save its factors.

    Example: jaxbounds factorize SmolLM2/ text.txt --budget 0.8 --layers '*block*'
    """
    factored_path(output)
    is_folder, function = Path(model).is_dir(), load_loss(loss)
    if is_folder == (checkpoint is not None):
        raise ValueError("give either a Hugging Face folder, or file.py:object with a checkpoint after the data")
    if is_folder and data.suffix.lower() != ".npz":
        samples = _windows(data, Path(model), length, tokens)
    else:
        samples = read_samples(data, None, None, divide_by, MAX_BYTES)
    if samples.train is None:
        raise ValueError("a cut is guided by data, so DATA must be a file, not a shape")
    if test is not None:
        others = read_samples(test, None, None, divide_by, MAX_BYTES)
        samples = samples._replace(test=others.test or others.train)
    if checkpoint is None:
        built, params = jb.models.from_pretrained(model)
        net = jb.trace(built, params, samples.example)
        saved = max(
            lazy_leaves(weights_in(Path(model)), None, MAX_BYTES).values(), key=lambda leaf: math.prod(leaf.shape)
        )
    else:
        built, calling = (
            load_model(model, json_object(model_kwargs, "--model-kwargs")),
            json_object(call_kwargs, "--call-kwargs"),
        )
        net, params = trace_model(built, [last_step(checkpoint)], samples.example, calling, subtree)
    guide = read_data(net, samples.train, "train", function)
    held = guide if samples.test is None else read_data(net, samples.test, "test", function)

    def loss_of(net: jb.Net, params: Any) -> float:
        return float(jb.observe(net, params, held.x, held.labels, loss=function).check().loss)

    options = {"inputs": guide.x, "labels": guide.labels, "loss": function, "layers": layers or None}
    before, small = loss_of(net, params), jb.factorize(net, params, budget=budget, progress=not quiet, **options)
    # The folder's weights were widened to float32, and the file is to be smaller than they were.
    factors = jax.tree.map(lambda leaf: jnp.asarray(leaf, saved.dtype), small.params) if is_folder else small.params
    small.save(output, factors)
    after = loss_of(jb.trace(small.apply, factors, samples.example), factors)
    where = f"{len(held.x):,} examples that {'guided' if held is guide else 'did not guide'} the cut"
    console = plain_console()
    console.print(f"{small}\nLoss before {before:.4f}, after {after:.4f}, on {where}", soft_wrap=True)
    console.print(f"Saved {output.stat().st_size / 1e6:,.1f} MB to {output}", soft_wrap=True)
