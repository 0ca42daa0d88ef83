"""The parts of a page. All text is escaped."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jaxbounds._base import cell_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def tag(name: str, text: Any) -> str:
    return f"<{name}>{html.escape(cell_text(text))}</{name}>"


def table_of(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    import pandas as pd

    lines = ["".join(tag("th", heading) for heading in headings)]
    lines += ["".join(tag("td", None if pd.isna(cell) else cell) for cell in row) for row in rows]
    return "<div><table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>"


def image(figure: "Figure", description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'


def figure_of(height: float, layout: Any = "constrained") -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(11, height), layout=layout)
