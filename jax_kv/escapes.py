"""Spelling out the characters that a terminal would obey, in text from a checkpoint or a model."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
# Unicode's line and paragraph separators, and its embeddings, overrides and isolates, which reorder a line.
_LAYOUT = [*range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_SPELLINGS = {
    **{code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"},
    **{code: f"\\u{code:04x}" for code in _LAYOUT},
}


def escape_controls(text: str) -> str:
    """Tabs and line feeds stay, and so do the joiners and marks that emoji and some scripts need."""
    return text.translate(_SPELLINGS)
