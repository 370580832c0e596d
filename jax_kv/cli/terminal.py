"""The command's input and output.

Text goes to standard output and everything else to standard error, none of it read as markup.
"""

import codecs
import contextlib
import errno
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from jax_kv.escapes import escape_controls

_LARGEST_FILE = 4 * 2**20  # Bytes: about a million tokens, which take seconds to encode.
_BYTE_ORDER_MARKS = {  # The mark of UTF-32 begins with that of UTF-16, so it comes first.
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


def write(text: str) -> None:
    """Writes to standard output at once. A file or a pipe gets the text as it is."""
    print(escape_controls(text) if sys.stdout and sys.stdout.isatty() else text, end="", flush=True)


def note(text: str, style: str = "dim") -> None:
    _open_console().print(escape_controls(text), style=style, soft_wrap=True)


def report_error(text: str) -> None:
    note(f"jax-kv: {text}", style="red")


@contextlib.contextmanager
def show_spinner(text: str) -> Iterator[None]:
    """Shows a spinner and the time taken, or one plain line where standard error is no terminal."""
    console = _open_console()
    if not console.is_interactive:
        note(text)
        yield
        return
    columns = SpinnerColumn(), TextColumn(text, markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        progress.add_task(text, total=None)
        yield


def _open_console() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def is_piped() -> bool:
    """Whether standard input is open, and is no terminal."""
    return sys.stdin is not None and not sys.stdin.isatty()


def name_file(file: str) -> str:
    return "Standard input" if file == "-" else file


def read_text(file: str) -> str:
    """A file, or with "-" standard input, less the line end and blank lines that editors leave last.

    CRLF and CR become LF. Everything else is kept, trailing and no-break spaces included.
    """
    text = _decode(_read_bytes(file), name_file(file))
    lines = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    return "\n".join(lines)


def _read_bytes(file: str) -> bytes:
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
            f"{name_file(file)} has more than {_LARGEST_FILE // 2**20} MiB, the limit for prompts. Split it."
        )
    return data


def _decode(data: bytes, name: str) -> str:
    """Takes UTF-8, or what a byte-order mark names. An encoding is never guessed."""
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
    return text
