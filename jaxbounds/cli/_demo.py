"""Bartlett, Foster and Telgarsky's experiment in small: one network, trained on true and on random labels.

Its bounds are vacuous, so the demo ends with one that is not.
"""

import io
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TimeElapsedColumn
from rich.table import Table

import jaxbounds as jb
from jaxbounds import compression, datasets, models, plot, training
from jaxbounds._io import replace_whole, require_ours

_KINDS = ("true", "random")
_DELTA = 0.05
_TITLE = "jaxbounds demo"
# Each checkpoint has had about three times the training of the one before.
_CHECKPOINT_DIVISORS = (30, 10, 3, 1)
_CERTIFICATE_STEPS, _GRID_STEP = 400, 2.0

# Each figure's values, with leading axes [kind of labels, checkpoint].
Results = dict[str, np.ndarray]


def run_demo(output: Path, *, steps: int, width: int, seed: int) -> None:
    _check_output(output)
    console = Console(highlight=False, markup=False, emoji=False)
    true = datasets.digits()
    # The test labels are random too: a bound speaks of the distribution that the training set came from.
    random = datasets.Dataset(
        *(split._replace(y=datasets.random_labels(split.y, seed=2 * seed + part)) for part, split in enumerate(true))
    )
    model = models.MLP((width, width), num_classes=10)
    checkpoint_steps = sorted({max(1, steps // divisor) for divisor in _CHECKPOINT_DIVISORS})
    console.print(
        f"A 64-{width}-{width}-10 ReLU network, trained on {len(true.train.y):,} digits "
        f"and tested on {len(true.test.y):,}."
    )

    progress = Progress("{task.description}", BarColumn(), TimeElapsedColumn(), console=Console(stderr=True))
    # Most of the time is compilation, which leaves a core idle.
    with progress, ThreadPoolExecutor(1) as background:
        certificate = background.submit(_certificate, true, seed)
        runs = [_train(model, true.train, None, checkpoint_steps, seed, progress, "Training on true labels")]
        initial = runs[0].initial
        runs.append(_train(model, random.train, initial, checkpoint_steps, seed, progress, "Training on random labels"))
        task = _begin(progress, f"Evaluating {len(runs) * len(checkpoint_steps)} checkpoints", total=None)
        results = _evaluate(model, runs, [true, random])
        progress.update(task, total=1, completed=1)

    console.print(_table(results, checkpoint_steps))
    console.print(_summary(results))
    _figure(results).savefig(picture := io.BytesIO(), format=output.suffix[1:], dpi=150, metadata={"Title": _TITLE})
    replace_whole(output, picture.getvalue())
    console.print(f"\nSaved the plot of margins to {output}", soft_wrap=True)
    console.print(certificate.result())


def _check_output(output: Path) -> None:
    """Find a mistake in the path before the training, not after it."""
    if not output.parent.is_dir():
        raise ValueError(f"The folder {output.parent} does not exist. Create it, or choose another --output.")
    if output.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"{output.name} does not name an image format. End --output with .png, .pdf or .svg.")
    require_ours(output, _TITLE)


def _begin(progress: Progress, description: str, total: int | None) -> TaskID:
    if not progress.console.is_terminal:  # a log shows no bars until the end
        progress.console.print(f"{description}...", highlight=False)
    return progress.add_task(description, total=total, visible=progress.console.is_terminal)


def _train(
    model: models.MLP,
    data: datasets.Split,
    initial: Any,
    checkpoint_steps: list[int],
    seed: int,
    progress: Progress,
    title: str,
) -> training.Run:
    task = _begin(progress, title, total=checkpoint_steps[-1])
    return training.train(
        model,
        optax.sgd(0.1, momentum=0.9),
        *data,
        steps=checkpoint_steps[-1],
        batch_size=100,
        seed=seed,
        initial=initial,
        checkpoint_steps=checkpoint_steps,
        on_step=lambda step: progress.update(task, completed=step),
    )


def _evaluate(model: models.MLP, runs: list[training.Run], data: list[datasets.Dataset]) -> Results:
    reference = runs[0].initial  # one seed, so every run starts here
    net = jb.trace(model, reference, data[0].train.x[:1])

    def figures(run: training.Run, index: int, dataset: datasets.Dataset) -> dict[str, Any]:
        params = jax.tree.map(lambda stack: np.asarray(stack)[index], run.checkpoints)
        sample = jb.observe(net, params, *dataset.train)
        bound = jb.bounds.spectral_margin(net, params, sample, delta=_DELTA, reference=reference)
        return {
            "train_error": sample.error,
            "test_error": _error(net, params, dataset.test),
            "lipschitz": jb.measures.lipschitz(net, params).value,
            "complexity": jb.measures.spectral_complexity(net, params, reference=reference).value,
            "bound": bound.value,
            "vacuous": bound.vacuous,
            "margins": sample.margins,
            "normalized_margins": jb.normalized_margins(net, params, sample, reference=reference),
        }

    indices = range(len(runs[0].checkpoint_steps))
    found = [[figures(run, index, dataset) for index in indices] for run, dataset in zip(runs, data, strict=True)]
    return {name: np.array([[each[name] for each in run] for run in found]) for name in found[0][0]}


def _error(net: jb.Net, params: Any, data: datasets.Split) -> float:
    return float(np.mean(np.asarray(net.apply(params, data.x)).argmax(1) != data.y))


def _table(results: Results, checkpoint_steps: list[int]) -> Table:
    table = Table("labels", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("step", "train\nerror", "test\nerror", "Lipschitz\nconstant", "spectral\ncomplexity"):
        table.add_column(heading, justify="right")
    table.add_column("bound on\ntest error", justify="right")
    table.add_column("vacuous")
    for run, kind in enumerate(_KINDS):
        for checkpoint, step in enumerate(checkpoint_steps):
            row = {name: values[run, checkpoint] for name, values in results.items()}
            table.add_row(
                kind,
                f"{step:,}",
                f"{row['train_error']:.1%}",
                f"{row['test_error']:.1%}",
                f"{row['lipschitz']:,.1f}",
                f"{row['complexity']:,.0f}",
                f"{row['bound']:,.0f}" if row["bound"] >= 100 else f"{row['bound']:.3g}",
                "yes" if row["vacuous"] else "no",
            )
        table.add_section()
    return table


def _summary(results: Results) -> str:
    raw, normalized = (np.median(results[name][:, -1], axis=-1) for name in ("margins", "normalized_margins"))
    return (
        "Median margin at the last step, true against random labels:\n"
        f"  raw         {raw[0]:.3g} against {raw[1]:.3g}\n"
        f"  normalized  {normalized[0]:.3g} against {normalized[1]:.3g}\n"
        f"\nThe bound holds with probability {1 - _DELTA:.0%} and keeps every constant. An error rate\n"
        "is at most 1, so a bound above 1 is vacuous: it guarantees nothing."
    )


def _certificate(data: datasets.Dataset, seed: int) -> str:
    """Trains a linear classifier for a short code, and certifies what its bytes decode to."""
    model, (x, y), steps = models.MLP((), num_classes=10), data.train, _CERTIFICATE_STEPS
    optimizer = training.quantization_aware(optax.adam(0.08), _GRID_STEP, steps=steps, bit_cost=2 / len(x), seed=seed)
    zeros = {"kernel": np.zeros((x[0].size, 10), np.float32), "bias": np.zeros(10, np.float32)}
    run = training.train(model, optimizer, x, y, steps=steps, initial={"params": {"Dense_0": zeros}})
    net = jb.trace(model, run.params, x[:1])
    code = compression.encode(net, run.params, step=_GRID_STEP)
    bound = jb.bounds.compression(net, code, x, y, delta=_DELTA).check()
    test_error = _error(net, compression.decode(net, code), data.test)
    return (
        f"\nA bound that says something: a linear classifier, compressed to {len(code)} bytes.\n"
        f"  train error  {float(bound.empirical_risk):.1%}\n"
        f"  test error   {test_error:.1%}\n"
        f"  certificate  {math.ceil(1000 * float(bound.value)) / 1000:.1%} at most, from the training set alone"
    )


def _figure(results: Results) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = [
        ("margins", "Raw margins", "margin"),
        ("normalized_margins", "Normalized by spectral complexity", "normalized margin"),
    ]
    for ax, (name, title, xlabel) in zip(figure.subplots(1, 2), panels, strict=True):
        curves = {f"{kind} labels": margins for kind, margins in zip(_KINDS, results[name][:, -1], strict=True)}
        plot.margin_distributions(curves, ax=ax, xlabel=xlabel).set_title(title)
    return figure
