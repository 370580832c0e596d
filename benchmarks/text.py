"""Puts text from elsewhere (errors, and names of devices, tests and functions) into a report, as text.

The reports are read both as Markdown and in a terminal. This module does not import JAX.
"""

import re
from collections.abc import Sequence

from jax_kv.escapes import escape_controls

# Characters that Markdown would act on. The others stay bare, so that names read well in a terminal.
_MARKUP = re.compile(
    r"""
    [|`*~$&<>\[\]\#]
    | \\(?![^\W_])                  # A backslash, unless a letter or a digit follows it.
    | (?<![^\W_])_ | _(?![^\W_])    # An underscore, unless it is inside a word.
    | :(?=//) | (?<=www)\.          # What makes an address a link.
    | ^[-+=]                        # What starts a list or a rule, or underlines a heading.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?: |$))")
_WHITESPACE = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})


def spell_line(text: object) -> str:
    """One line for a terminal, with line breaks and other control characters spelled out, as in Python."""
    return escape_controls(str(text).translate(_WHITESPACE))


def spell_lines(text: object) -> str:
    """As `spell_line`, but line feeds stay."""
    return "\n".join(map(spell_line, str(text).split("\n")))


def escape(text: object) -> str:
    """Markdown that shows `text` on one line: in a cell, a heading, a list item or a paragraph."""
    escaped = _MARKUP.sub(r"\\\g<0>", spell_line(text).strip())
    return _LIST_NUMBER.sub(r"\1\\\2", escaped)


def fence(text: str) -> str:
    """A Markdown code block that nothing in `text` can end."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    ticks = "`" * max(3, longest + 1)
    return f"{ticks}\n{spell_lines(text)}\n{ticks}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A Markdown table that reads well in a terminal too. Every cell is escaped."""
    lines = [[escape(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
