"""Spelling out the characters that a terminal would obey, in text from a checkpoint, a model or an error."""

import contextlib
from collections.abc import Iterator

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
# Unicode's line and paragraph separators, and its embeddings, overrides and isolates, which reorder a line.
_LAYOUT = [*range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_SURROGATES = range(0xD800, 0xE000)  # They stand for bytes that did not decode, and cannot be written out.
_SPELLINGS = {
    **{code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"},
    **{code: f"\\u{code:04x}" for code in (*_LAYOUT, *_SURROGATES)},
}


def escape_controls(text: str) -> str:
    """Tabs and line feeds stay, and so do the joiners and marks that emoji and some scripts need."""
    return text.translate(_SPELLINGS)


@contextlib.contextmanager
def escape_errors() -> Iterator[None]:
    """Escapes the message of an error that passes through, and of its causes, since a traceback prints them.

    Any of them may repeat a checkpoint's text: a tensor's or a file's name, or what a template raised.
    """
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        seen = set()
        while cause is not None and id(cause) not in seen:
            seen.add(id(cause))
            cause.args = tuple(escape_controls(arg) if isinstance(arg, str) else arg for arg in cause.args)
            cause = cause.__cause__
        raise
