"""The ranking that a report and the command line give: of each run's last step, and of nothing from the test set."""

from typing import TYPE_CHECKING, Any, NamedTuple

from jaxbounds.ranking._rows import from_test_data, gap_kind, measure_names, tidy
from jaxbounds.ranking._scores import ACROSS, BASELINE, rank_measures
from jaxbounds.tables import held_settings, is_ok

if TYPE_CHECKING:
    import pandas as pd


class Study(NamedTuple):
    """The `rows` that were ranked, their `scores`, the kind of `gap`, and in words which those are."""

    rows: "pd.DataFrame"
    scores: "pd.DataFrame"
    gap: str
    note: str


def rank_last_steps(table: "pd.DataFrame", hyperparameters: Any = None, gap: str | None = None) -> Study:
    """The scores come in the order of |τ|: a measure that falls as the gap grows predicts it too."""
    import pandas as pd

    hyperparameters = (
        table.attrs.get("hyperparameters", held_settings(table)) if hyperparameters is None else hyperparameters
    )
    from_test = [name for name in from_test_data(table) if name in table]
    table = tidy(table)
    table = table.assign(**{name: table.get(name, value) for name, value in (("step", None), ("status", "ok"))})
    table = table if "run" in table else table.assign(run=table.index.astype(str))
    # Step 0 is untrained. A checkpoint with no step stands for its run only if no other does.
    trained = table[~table["step"].isin([0])].sort_values("step", na_position="first", kind="stable")
    # Concatenated tables may each have a run of one name. The same checkpoint twice then shows it.
    names = trained[[name for name in ("run", "step", "checkpoint") if name in trained]].astype(str)
    copies = names.groupby(list(names), dropna=False).cumcount()
    last = trained[~pd.DataFrame({"run": trained["run"], "copy": copies}).duplicated(keep="last")]
    last = last[last["status"].map(is_ok).astype(bool)].sort_index()
    if len(last) < 2:
        raise ValueError(f"a ranking needs two runs whose last step is trained and sound, not {len(last)}.")
    held = hyperparameters if isinstance(hyperparameters, list | tuple) else [hyperparameters]
    names = measure_names(last, None, held)
    scores = rank_measures(last, hyperparameters=hyperparameters, columns=names, gap=gap)
    runs = max(len(last), table["run"].nunique())
    note = (
        f"Over each run's last step, for the {scores['runs'].max()} of {runs} runs in which that is trained, sound and "
        f"has a gap. What is made from the test set is not ranked: {', '.join(from_test)}."
    )
    if ACROSS in scores:
        baseline = scores[ACROSS][BASELINE]
        better = (scores[ACROSS].abs() > abs(baseline)).sum()
        note += (
            " The runs differ in their sample size n, so only those of one size are compared. Across sizes, the "
            f"baseline {BASELINE} alone has τ = {baseline:.2f}, which {better} of the {len(scores) - 1} columns beat."
        )
    return Study(last, scores.sort_values("tau", key=lambda tau: -tau.abs(), kind="stable"), gap_kind(last, gap), note)
