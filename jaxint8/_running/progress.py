"""Shows progress bars."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def track(
    items: Iterable[T], label: str, progress: bool | None, total: int | None = None
) -> Iterable[T]:
    """Wraps `items` in a progress bar.

    By default it appears only in a terminal or a notebook, once the work has taken a second.
    """
    if progress is False or not (progress or sys.stderr.isatty() or "ipykernel" in sys.modules):
        return items
    from tqdm import tqdm

    total = total and min(total, sys.maxsize)
    return tqdm(items, label, total, leave=False, delay=0 if progress else 1)
