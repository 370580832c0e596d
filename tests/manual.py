"""The manual's pages, and running their Python samples."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def pages_with_samples(*, needing_torch):
    """Cases for `parametrize`. A page that loads a pretrained model is left to CI."""
    cases = []
    for page in PAGES:
        code = "".join(samples(page))
        if code and ("import torch" in code) == needing_torch:
            marks = [pytest.mark.download, pytest.mark.exhaustive] if "load_model(" in code else []
            cases.append(pytest.param(page, id=page.name, marks=marks))
    return cases


def run_samples(page):
    """Runs the page's samples in order, in one namespace."""
    namespace = {"__name__": "__main__"}
    for number, sample in enumerate(samples(page), 1):
        exec(compile(sample, f"{page.name}, sample {number}", "exec"), namespace)
