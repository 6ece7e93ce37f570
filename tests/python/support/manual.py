"""The manual's pages, for the tests that run what they show."""

import re

from program import ROOT

DOCS = ROOT / "docs"


def code_blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / name).read_text(), re.M | re.S)
