"""What every package shares: results, statuses, logarithms, printing, option checks, chunks and trees."""

from jaxbounds._base._accuracy import EXACT_ERROR, ULP, device_allowance, device_error, error_beside, function_errors
from jaxbounds._base._chunks import Folded, chunks_of, even_size, fold, is_on_host, take_rows
from jaxbounds._base._devices import AXIS, SPLIT, WHOLE, from_all_hosts, in_a_row
from jaxbounds._base._errors import MissingGainsError, UnsupportedError
from jaxbounds._base._filtered_jit import (
    Skeleton,
    filtered_jit,
    filtered_shapes,
    is_array,
    split_arrays,
    usual_promotion,
)
from jaxbounds._base._given import as_array, as_targets, would_wrap
from jaxbounds._base._host import (
    any_in_jax,
    as_numpy,
    is_key,
    is_traced,
    jit_in_jax,
    on_host_if_known,
    rounded_up,
    stop_gradient,
    to_device,
    to_host,
    xp,
)
from jaxbounds._base._logspace import (
    as_float,
    finite_or_zero,
    floating,
    log_add,
    log_norm,
    log_sum,
    precise,
    rounding_allowance,
    safe_log,
    unit_scaled,
)
from jaxbounds._base._meshes import auto_sharded, is_sharded, on_auto_axes, outside_mesh, placed_like, without_mesh
from jaxbounds._base._options import check_shape, checked_choice, checked_number, traced_number, whole_number
from jaxbounds._base._printing import (
    Printable,
    Report,
    cell_text,
    differences,
    from_log,
    is_concrete,
    listed,
    number,
)
from jaxbounds._base._progress import progress_bar
from jaxbounds._base._results import Bound, Claim, Estimate, Measure, Result
from jaxbounds._base._status import Status, describe, flag, raise_if_flagged
from jaxbounds._base._trees import (
    Params,
    align_paths,
    is_weight,
    named_leaves,
    path_name,
    replace_leaves,
)
