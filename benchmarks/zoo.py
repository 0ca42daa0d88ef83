"""Trains 384 small MLPs, CNNs and ViTs on Fashion-MNIST to one loss, and tabulates their measures in zoo.csv.

    python benchmarks/zoo.py train FOLDER [FAMILY ...]
    python benchmarks/zoo.py evaluate FOLDER [FAMILY ...]
    python benchmarks/zoo.py table FOLDER
    python benchmarks/zoo.py rank

Stop any step and run it again: it goes on where it was. Families may run side by side. `rank` reads only zoo.csv.
"""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from _timing import print_table
from _zoo_networks import GRID, WIDTHS, data, model_of, settings_of, train
from flax import traverse_util

import jaxbounds as jb

TABLE = Path(__file__).with_name("zoo.csv")
SHOWN = ["jiang.spectral_main", "jiang.frobenius_product", "1/√n"]
HYPERPARAMETERS = ["width", "depth", *GRID]
COLUMNS = [
    "measures.distance",
    "measures.power_law_exponent",
    "measures.weighted_exponent",
    "measures.measured_lipschitz",
    "measures.input_margin",
    "measures.all_layer_margin",
    "rates.parameter_count",
    "rates.input_margin",
    "rates.all_layer_margin",
    "rates.measured_spectral_margin",
    "rates.measured_pac_bayes_spectral",
    "curvature.top_eigenvalue",
    "curvature.fisher_rao",
    {
        "curvature.trace": functools.partial(jb.curvature.trace, tolerance=0.02),
        "curvature.relative_sharpness": functools.partial(jb.curvature.sharpness, relative=True, radius=0.5, steps=8),
    },
    "jiang",
]


def train_family(folder, family):
    for name, run in settings_of(family).items():
        if (folder / name).exists():
            continue
        partial = folder / f".{name}"
        partial.mkdir(parents=True, exist_ok=True)
        checkpoints = train(name, run)
        for step, params in checkpoints.items():
            np.savez(partial / f"step_{step}.npz", **traverse_util.flatten_dict(params, sep="/"))
        partial.rename(folder / name)
        print(name, f"{max(checkpoints)} steps" if max(checkpoints) else "did not reach the loss", flush=True)


def shapes_of(family, width, depth, **_):
    return jax.eval_shape(model_of(family, width, depth).init, jax.random.key(0), data()[0][0][:1])


@functools.cache
def net_of(family, width, depth):
    return jb.trace(model_of(family, width, depth), shapes_of(family, width, depth), data()[0][0][:1])


def trained(folder, family):
    """The last checkpoint of each run that reached the loss."""
    found = {name: jb.checkpoints.find(folder / name) for name in settings_of(family)}
    return {name: paths[-1] for name, paths in found.items() if len(paths) > 1}


def evaluate_family(folder, family):
    runs, ((x, y), test) = settings_of(family), data()
    nets = {name: net_of(family, run["width"], run["depth"]) for name, run in runs.items()}
    initial = {name: folder / name / "step_0.npz" for name in runs}
    for n in GRID["n"]:
        last = {name: path for name, path in trained(folder, family).items() if runs[name]["n"] == n}
        output = folder / f"{family}_{n}.csv"
        jb.evaluate(nets, last, train=(x[:n], y[:n]), test=test, reference=initial, columns=COLUMNS, output=output)
        jax.clear_caches()


def write_table(folder):
    table = pd.concat(jb.read_table(folder / f"{family}_{n}.csv") for family in WIDTHS for n in GRID["n"])
    table = table.assign(run=table["checkpoint"], format_version=1).drop(columns="checkpoint")
    table.insert(0, "checkpoint", [f"{run}/step_{step}" for run, step in zip(table["run"], table["step"], strict=True)])
    table.to_csv(TABLE, index=False, float_format="%.5g")


def read():
    """The zoo's sound rows, with a column for each hyperparameter."""
    table = jb.read_table(TABLE)
    settings = pd.DataFrame({name: run for family in WIDTHS for name, run in settings_of(family).items()}).T
    return table[table["status"] == "ok"].join(settings.infer_objects(), on="run")


def rank():
    table = read()
    print("the committed table. Runs kept of 128: " + ", ".join(f"{(table.family == f).sum()} {f}" for f in WIDTHS))
    columns = [name for name in table if "." in name]
    score = functools.partial(jb.rank_measures, hyperparameters=HYPERPARAMETERS, columns=columns, resamples=0)
    scores = {family: score(table[table.family == family]) for family in WIDTHS}
    strength = sum(own["granulated_tau"] for own in scores.values()).abs().dropna().sort_values(ascending=False)

    def row(name):
        figures = (own.loc[name, ["tau", "granulated_tau", "tau_across_sizes"]] for own in scores.values())
        return f"`{name}`", *(", ".join(f"{value:.2f}" for value in each.fillna(0)) for each in figures)

    print_table(["column", *WIDTHS], map(row, dict.fromkeys([*strength.index[:8], *SHOWN])))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["train", "evaluate", "table", "rank"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("zoo"), help="for the weights; 200 MB")
    parser.add_argument("families", nargs="*", default=list(WIDTHS))
    options = parser.parse_args()
    if options.step == "table":
        write_table(options.folder)
    elif options.step == "rank":
        rank()
    else:
        for family in options.families:
            (train_family if options.step == "train" else evaluate_family)(options.folder, family)


if __name__ == "__main__":
    main()
