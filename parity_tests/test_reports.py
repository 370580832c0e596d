"""Errors and names stay text in the parity and benchmark reports, as a Markdown parser reads them."""

import pytest
from markdown_it import MarkdownIt

from benchmarks import report
from benchmarks.race import Bound, Race, Results
from benchmarks.text import fence
from parity_tests.report import Comparison, Report

MARKUP = [
    r"a | b \| c \\| d \ ",
    "<img src=x> </table> <!-- &amp; <https://example.com>",
    "`code` ``` *em* _em_ __init__ ~~out~~ $x$ snake_case",
    "[link](https://example.com) ![image](x) [^1]",
    "# heading #",
    "> quote",
    "- item",
    "+ item",
    "1. item",
    "---",
    "    indented",
]
CONTROLS = {
    "one\n\n# two\r\tthree": r"one\n\n# two\r\tthree",
    "\x1b[2J \x9b2J \x07 \x00": r"\x1b[2J \x9b2J \x07 \x00",
    "é漢 \u202e \u2066 \u2028 \ud800": r"é漢 \u202e \u2066 \u2028 \ud800",
}
TEXTS = pytest.mark.parametrize(
    ("text", "shown"), [*((text, text.strip()) for text in MARKUP), *CONTROLS.items()], ids=ascii
)


def parse(markdown):
    """Each element's type and words. Spaces are collapsed, as a browser collapses them."""
    assert markdown.replace("\n", "").isprintable()
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    return [(each.type, each.content.split()) for block in blocks for each in block.children or [block]]


def assert_stays_text(render, text, shown):
    """The report has the elements that it has for a plain word, and shows `shown` in the word's places."""
    plain = parse(render("WORD"))
    assert any("WORD" in words for _, words in plain)
    expected = [(kind, " ".join(words).replace("WORD", shown).split()) for kind, words in plain]
    assert parse(render(text)) == expected


@TEXTS
def test_the_parity_report_keeps_text_as_text(text, shown):
    def render(text):
        return Report({"device": text}, cases=[("test", Comparison(text, text, text, 0.5, 0.5))]).markdown()

    assert_stays_text(render, text, shown)


@TEXTS
def test_the_benchmark_report_keeps_text_as_text(tmp_path, monkeypatch, text, shown):
    def render(text):
        monkeypatch.setattr(report, "machine", lambda: {"device": text})
        bounds = [Bound(text, "ours", at_least=1)]
        races = {
            device: Race(
                text, {text: 2.0, "ours": 1.0}, bounds, {"peer": text}, notes=[text], appends=appends
            )
            for device, appends in {"cpu": {}, "gpu": {text: True}}.items()
        }
        report.write(tmp_path, Results(races, {text: {f"{text} int8": 1.0}}, [text]))
        return (tmp_path / "benchmarks.md").read_text("utf-8")

    assert_stays_text(render, text, shown)


def test_an_address_is_no_link_and_a_name_reads_plainly_in_a_terminal():
    lines = report.markdown(Race("my_kernel 2.8.3+cu12", {}, notes=["https://a.org www.a.org"])).splitlines()
    assert (lines[0], lines[-1]) == ("### my_kernel 2.8.3+cu12", r"- https\://a.org www\.a.org")


def test_nothing_in_a_log_ends_its_code_block():
    assert parse(fence("```\n# one\n````\n\x1b")) == [("fence", ["```", "#", "one", "````", r"\x1b"])]
