"""Result tables on disk, and the journal from which a sweep resumes."""

from jaxbounds.tables._files import (
    DELTA_COLUMN,
    FIXED_COLUMNS,
    LAYERS,
    LOSS_COLUMNS,
    SIZE_COLUMN,
    USUAL_DELTA,
    Row,
    as_frame,
    is_ok,
    is_result,
    numbers,
    read_table,
    records,
    table_path,
)
from jaxbounds.tables._join import join_tables, merged_rows, save_table
from jaxbounds.tables._output import Output
from jaxbounds.tables._settings import as_columns, held_settings, is_settings_source, settings_by_run
