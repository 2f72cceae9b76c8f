"""Tables that print in a terminal and render in Jupyter."""

import html
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
_FEW_ROWS, _A_SCREEN = 16, 40
_NUMBER = re.compile(r"(\d+)")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str]  # The columns that align right.
    summary: Sequence[str]
    ungrouped: Sequence[Sequence[str]] = ()  # If `rows` are groups, one row for each member.


def _common_name(names: Sequence[str]) -> str:
    """Returns one name for a group, with a `*` for each number that differs, as in a `Rule`."""
    if len(names) == 1:
        return names[0]
    if len({_NUMBER.sub("0", name) for name in names}) > 1:
        return f"{names[0]} and {len(names) - 1} more"
    parts = zip(*map(_NUMBER.split, names), strict=True)
    return "".join(own[0] if len(set(own)) == 1 else "*" for own in parts) + f" (x{len(names)})"


def grouped_table(
    header: Sequence[str],
    items: Sequence[tuple[str, T]],
    alike: Callable[[T], Hashable],
    cells: Callable[[Sequence[T]], Sequence[str]],
    numeric: Sequence[str],
    summary: Sequence[str],
) -> Table:
    """Returns a table with a row for each named item, or for each group if there are many.

    Items are grouped if `alike` gives them the same key and their names differ only in numbers. If
    that still leaves more than a screen of rows, the names are ignored.
    """
    rows = each = [[name, *cells([item])] for name, item in items]
    for most, numbers_only in ((_FEW_ROWS, True), (_A_SCREEN, False)):
        if len(rows) > most:
            groups: dict[Hashable, list[tuple[str, T]]] = {}
            for name, item in items:
                key = numbers_only and _NUMBER.sub("0", name), alike(item)
                groups.setdefault(key, []).append((name, item))
            members = (zip(*group, strict=True) for group in groups.values())
            rows = [[_common_name(names), *cells(own)] for names, own in members]
    return Table(header, rows, numeric, summary, each if len(rows) < len(each) else ())


class Tabular:
    """A base class that prints the subclass's `_table()` as text, or as HTML in Jupyter."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        table = self._table()
        rows = [[_printable(cell) for cell in row] for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        widths[-1] = min(widths[-1], 30)  # One long note must not stretch the rule.
        rows.insert(1, ["-" * width for width in widths])
        aligns = [">" if name in table.numeric else "<" for name in table.header]
        lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows]
        more = ["", f"to_dict() has all {len(table.ungrouped)} rows."] if table.ungrouped else []
        return "\n".join([*map(_printable, table.summary), "", *lines, *more])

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

        def folded(title: str, rows: Sequence[Sequence[str]], is_open: bool) -> str:
            body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in rows)
            return (
                f"<details{' open' * is_open}><summary>{title}</summary>"
                f'<table style="table-layout:auto"><thead><tr>{row("th", table.header)}</tr>'
                f"</thead><tbody>{body}</tbody></table></details>"
            )

        parts = [folded("Details", table.rows, True)]
        if table.ungrouped:
            parts.append(folded(f"All {len(table.ungrouped)} rows", table.ungrouped, False))
        summary = "<br>".join(map(html.escape, table.summary))
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{summary}</p>{"".join(parts)}</div>'


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size_text(size: float) -> str:
    return f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def range_text(bounds: Any) -> str:
    return "" if bounds is None else f"[{bounds[0]:.3g}, {bounds[1]:.3g}]"
