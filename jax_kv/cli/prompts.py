"""Prompts from arguments, files and standard input."""

import argparse
import codecs
import errno
import sys
from pathlib import Path

from jax_kv.cli import terminal

_LARGEST_FILE = 4 * 2**20  # Bytes: about a million tokens, which take seconds to encode.
_BYTE_ORDER_MARKS = {  # The mark of UTF-32 begins with that of UTF-16, so it comes first.
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


def read_prompts(options: argparse.Namespace) -> list[str]:
    """The arguments as they stand, then what each file holds."""
    prompts = list(options.prompts)
    files = options.file
    if "" in prompts:
        raise ValueError(f"Prompt {prompts.index('') + 1} is empty; expected some text to continue.")
    if prompts == ["-"] and not files:
        prompts = []
        files = ["-"]
    elif not prompts and not files:
        if sys.stdin is None or sys.stdin.isatty():
            raise ValueError('No prompt. Give one, as in: jax-kv generate "Once upon a time", or use --file.')
        files = ["-"]
    for file in files:
        name = "Standard input" if file == "-" else file
        text = _read_text(file, name)
        if not text:
            raise ValueError(f"{name} is empty; expected some text to continue.")
        prompts += [line for line in text.split("\n") if line.strip()] if options.lines else [text]
    return prompts


def read_message(message: str) -> str:
    """The message, then an empty line and the text on standard input, if that has any and is no terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return message
    terminal.note("Reading standard input")  # A pipe that is left open would otherwise look like a hang.
    text = _read_text("-", "Standard input")
    return f"{message}\n\n{text}" if text else message


def _read_text(file: str, name: str) -> str:
    """The line end and blank lines that editors leave last are no part of the text."""
    lines = _decode(_read(file, name), name).split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    return "\n".join(lines)


def _read(file: str, name: str) -> bytes:
    try:
        if file == "-":
            data = b"" if sys.stdin is None else sys.stdin.buffer.read(_LARGEST_FILE + 1)
        else:
            with Path(file).expanduser().open("rb") as opened:
                data = opened.read(_LARGEST_FILE + 1)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves standard input open for writing only.
            return b""
        raise OSError(f"Cannot read the prompt file {file}: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise ValueError(
            f"{name} has more than {_LARGEST_FILE // 2**20} MiB, the limit for prompts. Split it."
        )
    return data


def _decode(data: bytes, name: str) -> str:
    """Text with plain line ends and no byte-order mark. An encoding is never guessed."""
    encoding = next((found for mark, found in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{name} is not {encoding} text: line {line} has the byte 0x{data[error.start]:02x}. "
            "Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(
            f"{name} holds NUL bytes, so it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8."
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
