"""The opening of a report: which columns predict the gap, and how sure that is."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxbounds._base import cell_text, listed
from jaxbounds.ranking import ACROSS, BASELINE, Study, chance_variance, deviations, gaps, rank_last_steps
from jaxbounds.reports._html import figure_of, image, table_of, tag
from jaxbounds.tables import held_settings

if TYPE_CHECKING:
    import pandas as pd

_MOST_SCATTERS = 3
# With fewer, even a perfect order comes by chance more than one time in twenty.
_FEWEST_RUNS = 5
_MEANINGS = (
    "Kendall's τ is 1 if a column orders all runs as the gap does, −1 if in reverse, and near 0 if it says nothing. "
    "Intervals are 95%, for each column by itself, so the best of many is likely to be a little too high."
)
_WITH_SETTINGS = (
    " The granulated τ compares only runs that differ in one hyperparameter. CMI, from 0 to 1, is what a column still "
    "tells when two hyperparameters are known."
)


def answer(table: "pd.DataFrame", hyperparameters: Any, gap: str | None) -> tuple[bool, list[str]]:
    """Whether there are enough runs for a ranking to say something, and the section."""
    heading = tag("h2", "Which numbers track the gap")
    try:
        study = rank_last_steps(table, (), gap)
    except ValueError as error:
        return False, [heading, tag("p", f"Not drawn: {error}")]
    # Outside the guard: a fault in the hyperparameters is the caller's to hear of.
    if hyperparameters is not None or "hyperparameters" in table.attrs or held_settings(table):
        study = rank_last_steps(table, hyperparameters, gap)
    return study.scores["runs"].max() >= _FEWEST_RUNS, [heading, *_ranking(study)]


def _ranking(study: Study) -> Iterator[str]:
    from jaxbounds import plot

    scores = study.scores
    yield f"<p>{tag('strong', verdict(study))}</p>"
    yield tag("p", f"{study.note} {_MEANINGS}{_WITH_SETTINGS if 'cmi' in scores else ''}")
    yield table_of(*score_rows(scores))
    best = scores.index[scores["tau"].notna()][:_MOST_SCATTERS]
    if len(best):
        figure, rows = figure_of(3.4), study.rows
        for name, ax in zip(best, figure.subplots(1, len(best), sharey=True, squeeze=False)[0], strict=True):
            values = rows[name].astype(float)
            ax.scatter(values, gaps(rows, study.gap), s=12, alpha=0.6, linewidths=0)
            ax.set_xscale("log" if 0 < 20 * values.min() < values.max() < 1e100 else "linear")
            ax.set_xlabel(cell_text(name), parse_math=False)
        figure.axes[0].set_ylabel(f"gap in {study.gap}")
        yield image(figure, "The gap against the best columns")
    is_granulated = "granulated_tau" in scores and scores["granulated_tau"].notna().any()
    statistics = ["tau", "granulated_tau"] if is_granulated else ["tau"]
    figure = figure_of(1 + 0.22 * len(scores))
    for statistic, ax in zip(statistics, figure.subplots(1, len(statistics), squeeze=False)[0], strict=True):
        plot.ranking(scores, statistic=statistic, ax=ax)
    yield image(figure, "Kendall's tau of each column with the generalization gap")


def _interval(row: Any, name: str) -> str:
    ends = (row[f"{name}_low"], row[f"{name}_high"])
    shown = "" if row[name] != row[name] else f"{row[name]:.2f}"
    return shown if ends[0] != ends[0] else f"{shown} ({ends[0]:.2f} to {ends[1]:.2f})"


def score_rows(scores: "pd.DataFrame") -> tuple[list[str], list[list[Any]]]:
    """Headings and rows, for a page or a terminal."""
    more = "cmi" in scores
    rows = [
        [
            name,
            int(row["runs"]),
            _interval(row, "tau"),
            *([_interval(row, "granulated_tau"), round(row["cmi"], 3)] if more else []),
            *([round(row[ACROSS], 2)] if ACROSS in scores else []),
        ]
        for name, row in scores.iterrows()
    ]
    return ["column", "runs", "τ", *["granulated τ", "CMI"] * more, *["τ across sizes"] * (ACROSS in scores)], rows


def verdict(study: Study) -> str:
    """A column that only some runs have is not compared with those that all have."""
    scores = study.scores.drop(BASELINE, errors="ignore")
    scores = scores[scores["runs"] >= 0.9 * scores["runs"].max()]
    # The columns share the 5% risk that one of them looks good by chance.
    by_chance = deviations(1 - 0.05 / max(1, len(scores))) * scores["runs"].map(chance_variance) ** 0.5
    clear = scores[((scores["tau_low"] > 0) | (scores["tau_high"] < 0)) & (scores["tau"].abs() > by_chance)]
    gap = f"the gap between test and training {study.gap}"
    if clear.empty:
        return f"No column is shown to predict {gap}: with {study.scores['runs'].max()} runs, the best could be chance."
    name, best = next(clear.iterrows())
    least = min(abs(best["tau_low"]), abs(best["tau_high"]))
    close = [str(other) for other in clear.index[1:] if abs(clear["tau"][other]) >= least]
    way = "the larger it is, the larger the gap" if best["tau"] > 0 else "the larger it is, the smaller the gap"
    rivals = f" Within that interval too: {listed(close, 4)}." if close else ""
    return (
        f"{name} predicts {gap} best, with τ = {_interval(best, 'tau')}: {way}.{rivals} "
        f"{len(clear)} of {len(scores)} columns do better than chance would let any of them."
    )
