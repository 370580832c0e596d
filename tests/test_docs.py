"""Runs the manual's Python samples, and checks its links and the names in it."""

import inspect
import re

import pytest

import jax_kv
from tests.manual import PAGES, ROOT, pages_with_samples, read, run_samples, samples


# `parity_tests/test_docs.py` runs the pages that need torch.
@pytest.mark.parametrize("page", pages_with_samples(needing_torch=False))
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_samples(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_escapes_the_runner(page):
    assert len(re.findall(r"```\s*py", read(page), re.IGNORECASE)) == len(samples(page))


def list_public_names():
    """Yields each exported name, each public member of a class, and the options of all of them."""
    yield from jax_kv.__all__
    yield from jax_kv.bert_padding.__all__
    yield from inspect.signature(jax_kv.nnx.CachedAttention.__init__).parameters
    for name in jax_kv.__all__:
        exported = getattr(jax_kv, name)
        members = vars(exported) if inspect.isclass(exported) else {name: exported}
        for member_name in members:
            if member_name.startswith("_") and member_name != "__call__":
                continue
            yield member_name
            member = getattr(exported, member_name, exported)
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield from inspect.signature(member).parameters


def test_every_public_name_and_option_is_in_the_manual():
    words = {"self", "__call__"}
    for page in ROOT.glob("docs/*.md"):
        for code in re.findall(r"```.*?```|`.*?`", read(page), re.DOTALL):
            words.update(re.findall(r"\w+", code))
    assert set(list_public_names()) - words == set()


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
