"""Text to standard output and everything else to standard error, none of it read as markup."""

import contextlib
import io
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

# A model's text or a checkpoint's messages may hold control characters, which a terminal would obey.
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}


def set_up_streams() -> None:
    """Keeps a character that the terminal's encoding lacks, or a stray byte typed, from ending the run."""
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "surrogateescape")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def _stderr() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def write(text: str) -> None:
    """Writes to standard output at once."""
    print(text.translate(_CONTROLS), end="", flush=True)


def note(text: str, style: str = "dim") -> None:
    _stderr().print(text.translate(_CONTROLS), style=style, soft_wrap=True)


def error(text: str) -> None:
    note(f"jax-kv: {text}", style="red")


@contextlib.contextmanager
def busy(text: str) -> Iterator[None]:
    """Shows a spinner and the time taken, or one plain line where standard error is no terminal."""
    stderr = _stderr()
    if not stderr.is_interactive:
        note(text)
        yield
        return
    columns = SpinnerColumn(), TextColumn(text, markup=False), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as progress:
        progress.add_task(text, total=None)
        yield
