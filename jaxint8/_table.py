"""Tables that print in a terminal and render in Jupyter."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str]  # The columns that align right.
    summary: Sequence[str]


class Tabular:
    """Gives text and HTML to a class that can make a `Table`."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        table = self._table()
        rows = [[_printable(cell) for cell in row] for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        aligns = [">" if name in table.numeric else "<" for name in table.header]
        lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", *table.summary])

    def _repr_html_(self) -> str:
        table = self._table()

        # No colours are set, so the table follows a light or a dark theme.
        def row(tag: str, cells: Sequence[str]) -> str:
            return "".join(
                f'<{tag} style="text-align:{"right" if name in table.numeric else "left"};'
                f'white-space:{"normal" if name == "notes" else "nowrap"}">'
                f"{html.escape(cell)}</{tag}>"
                for name, cell in zip(table.header, cells, strict=True)
            )

        body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in table.rows)
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table style="table-layout:auto">'
            f"<thead><tr>{row('th', table.header)}</tr></thead><tbody>{body}</tbody></table>"
            f"<p>{'<br>'.join(map(html.escape, table.summary))}</p></div>"
        )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size_text(size: float) -> str:
    return f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def range_text(bounds: Any) -> str:
    return "" if bounds is None else f"[{bounds[0]:.3g}, {bounds[1]:.3g}]"
