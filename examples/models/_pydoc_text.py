"""A small corpus that needs no download: the help topics that ship with Python.

The text is from the Python documentation (Python Software Foundation, PSF License 2.0).
"""

import hashlib
import re
from pydoc_data.topics import topics

_HELD_OUT_ONE_IN = 8


def texts() -> tuple[str, str]:
    """Returns the training text and the held-out text, one paragraph a line.

    Topics repeat each other and change between Python versions, so a paragraph's side depends
    only on its own words. One that was trained on is never held out under another version,
    unless it was reworded there.
    """
    paragraphs = {
        " ".join(paragraph.split())
        for topic in topics.values()
        for paragraph in re.split(r"\n\s*\n", topic)
    }
    # Tables are mostly borders, which would flatter any model.
    by_hash = sorted((_hash(p), p) for p in paragraphs if p and not p.startswith("+-"))
    train = "".join(p + "\n" for h, p in by_hash if h % _HELD_OUT_ONE_IN != 0)
    held_out = "".join(p + "\n" for h, p in by_hash if h % _HELD_OUT_ONE_IN == 0)
    return train, held_out


def _hash(paragraph: str) -> int:
    return int.from_bytes(hashlib.sha256(paragraph.encode()).digest()[:8], "big")
