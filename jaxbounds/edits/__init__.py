"""Changes to effective weights, written back into the parameter tree."""

from jaxbounds.edits._curve import truncation_curve
from jaxbounds.edits._factored import FACTORED_KEY, FACTORED_VERSION, Factored, Place, factored_path
from jaxbounds.edits._factorize import factorize, unread_leaves
from jaxbounds.edits._rebalance import rebalance
from jaxbounds.edits._truncate import split_layers, truncate
from jaxbounds.edits._write import Written, in_tree, require_writable, spacing, with_weights, written
