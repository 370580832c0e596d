"""Text to standard output and everything else to standard error, none of it read as markup."""

import contextlib
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from jax_kv.escapes import escape_controls


def set_up_streams() -> None:
    """Keeps a character that the terminal's encoding lacks, or a stray byte typed, from ending the run."""
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "surrogateescape")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def escape_diagnostics() -> None:
    """Spells out control characters in every library's log lines and warnings, and in a traceback.

    Standard error itself cannot be filtered, because progress bars draw with those characters.
    """
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *args, **kwargs: escape_controls(format_warning(*args, **kwargs))
    logging.setLogRecordFactory(_EscapedRecord)
    sys.excepthook = lambda _kind, error, _frames: sys.stderr.write(_format_traceback(error))


class _EscapedRecord(logging.LogRecord):
    """Escaping the record also covers the handlers that other libraries install for themselves."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.exc_info and self.exc_info[1] is not None:
            self.exc_text = _format_traceback(self.exc_info[1]).rstrip()

    def getMessage(self) -> str:
        return escape_controls(super().getMessage())


def _format_traceback(error: BaseException) -> str:
    return escape_controls("".join(traceback.format_exception(error)))


def _stderr() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def write(text: str) -> None:
    """Writes to standard output at once. A file or a pipe gets the text as it is."""
    print(escape_controls(text) if sys.stdout and sys.stdout.isatty() else text, end="", flush=True)


def note(text: str, style: str = "dim") -> None:
    _stderr().print(escape_controls(text), style=style, soft_wrap=True)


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
