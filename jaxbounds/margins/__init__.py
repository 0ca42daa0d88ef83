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
from jaxbounds.margins._count import checked_loss_range, checked_range, count_errors, row_errors
from jaxbounds.margins._example import error_of, loss_of
from jaxbounds.margins._labels import IGNORED, INVALID, Loss, Targets, checked_targets, logits_shape, warn_if_unshifted
from jaxbounds.margins._observe import checked_examples, observe, sample_of
from jaxbounds.margins._operators import counted_mean, default_margin, margin, margin_error, mean_ramp, ramp_risk
from jaxbounds.margins._pass import Plan, largest_chunk, plan_for
from jaxbounds.margins._predictions import UNDECIDED, class_labels, disagreement, noisy_predictions, predictions
from jaxbounds.margins._sample import Sample, choose_margin, labelled_margins, measured_gains, sample_status
