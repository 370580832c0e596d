"""Checks the manual's links and names, and runs its Python samples in order, with one namespace a page."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def case(page):
    pretrained = "load_model(" in "".join(samples(page))
    marks = [pytest.mark.download, pytest.mark.exhaustive] if pretrained else []
    return pytest.param(page, id=page.name, marks=marks)


# The parity suite runs the pages that need torch.
@pytest.mark.parametrize(
    "page", [case(p) for p in PAGES if samples(p) and "import torch" not in p.read_text()]
)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_architecture_page_names_real_code():
    text = (ROOT / "docs" / "architecture.md").read_text()
    for path in re.findall(r"`([\w/]+(?:\.py|\.cc|/))`", text):
        assert (ROOT / "jax_kv" / path).exists() or (ROOT / path).exists(), path
    places = re.findall(r"((?:`\w+`, )*`\w+`)\sin\s`([\w/]+\.py)`", text)
    assert places
    for names, path in places:
        defined = re.findall(r"^(?: *def |class |)(\w+)", (ROOT / "jax_kv" / path).read_text(), re.M)
        assert set(re.findall(r"\w+", names)) <= set(defined), path
