"""Margin operators, and the pass over the data."""

from jaxbounds.margins._accumulators import (
    ACCUMULATORS,
    COLUMNS,
    GRAM,
    OF_POWERS,
    POWERS,
    REFERENCE_HIDDEN,
    Accumulator,
)
from jaxbounds.margins._copies import marks_of, shared_examples, some_marks, warn_of_copies
from jaxbounds.margins._count import checked_loss_range, checked_range, count_errors, row_errors
from jaxbounds.margins._door import checked_data, checked_examples, require_shifted
from jaxbounds.margins._example import UNDECIDED, error_of, loss_of
from jaxbounds.margins._labels import IGNORED, INVALID, Loss, Targets, checked_targets, logits_shape
from jaxbounds.margins._loss import require_no_broadcast
from jaxbounds.margins._observe import observe, sample_of
from jaxbounds.margins._operators import counted_mean, default_margin, margin, margin_error, mean_ramp, ramp_risk
from jaxbounds.margins._padding import by_layer, find_padding, rows_of
from jaxbounds.margins._pass import Plan, largest_chunk, plan_for
from jaxbounds.margins._predictions import (
    class_labels,
    differing_shares,
    disagreement,
    noisy_predictions,
    over_draws,
    predictions,
    unmasked,
)
from jaxbounds.margins._sample import Sample, choose_margin, labelled_margins, measured_gains, sample_status
