"""What the readers of checkpoints and of data share."""

from jaxbounds._io._data_names import by_meaning, is_data_set, split_and_rest
from jaxbounds._io._files import (
    MAX_BYTES,
    as_path,
    local_path,
    on_disk,
    reading,
    replace_whole,
    require_ours,
    require_within,
)
from jaxbounds._io._formats import file_format
from jaxbounds._io._npz import UNTYPED_BYTE, array_names, array_shapes, read_npz
