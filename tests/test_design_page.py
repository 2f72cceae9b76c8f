"""The fused program that docs/design.md shows is the one that its code prints."""

import re
from pathlib import Path

import pytest

import jaxint8

PAGE = (Path(__file__).parent.parent / "docs" / "design.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.skipif(jaxint8.info().backend == "xla", reason="nothing is fused on this backend")
def test_the_listing_is_what_the_code_prints(capsys):
    exec("\n".join(blocks("python")), {"__name__": "design"})
    _diagram, listing = blocks("text")
    assert capsys.readouterr().out == listing
