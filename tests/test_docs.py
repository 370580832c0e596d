"""Runs the manual's Python samples, and checks its links and the code that it names."""

import re

import pytest

from tests.manual import PAGES, ROOT, pages_with_samples, read, run_samples


# `parity_tests/test_docs.py` runs the pages that need torch.
@pytest.mark.parametrize("page", pages_with_samples(needing_torch=False))
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_samples(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, path


def test_the_architecture_page_names_real_code():
    text = read(ROOT / "docs" / "architecture.md")
    for path in re.findall(r"`([\w/]+(?:\.py|\.cc|/))`", text):
        assert (ROOT / "jax_kv" / path).exists() or (ROOT / path).exists(), path
    places = re.findall(r"((?:`\w+`, )*`\w+`)\sin\s`([\w/]+\.py)`", text)
    assert places
    for names, path in places:
        defined = re.findall(r"^(?: *def |class |)(\w+)", read(ROOT / "jax_kv" / path), re.M)
        assert set(re.findall(r"\w+", names)) <= set(defined), path
