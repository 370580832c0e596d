"""Running a command line: the process's settings, the subcommand, and its exit status."""

import argparse
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax

from jax_kv.cli import CLOSED_PIPE, FAILED, INTERRUPTED, chat, doctor, generate, terminal
from jax_kv.cli.options import parse
from jax_kv.escapes import escape_controls

_COMMANDS = {"generate": generate.run, "chat": chat.run, "doctor": doctor.run}


def main(options: argparse.Namespace) -> None:
    """Sets up the process, which the library never does, and runs the command in it."""
    _set_up_streams()
    _escape_diagnostics()
    _keep_compiled_programs()
    status = _run_command(options)
    if status in (INTERRUPTED, CLOSED_PIPE):
        os._exit(status)  # A normal exit would wait for the compiler, and flush into the closed pipe.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs a command line in the process as it is, and gives its exit status."""
    return _run_command(parse(arguments))


def _run_command(options: argparse.Namespace) -> int:
    if options.debug:
        logging.basicConfig()
        logging.getLogger("jax_kv").setLevel(logging.DEBUG)
    try:
        return _COMMANDS[options.command](options)
    except BrokenPipeError:
        return CLOSED_PIPE
    except KeyboardInterrupt:
        terminal.note("Interrupted.")
        return INTERRUPTED
    except (ValueError, OSError, ArithmeticError, MemoryError, RuntimeError) as error:
        if options.debug:
            raise
        terminal.report_error(str(error) or type(error).__name__)
        return FAILED


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache. JAX's own environment variables come first."""
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax-kv"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        terminal.note(f"Compiled programs will not be kept ({error}). Set JAX_COMPILATION_CACHE_DIR.")
    else:
        jax.config.update("jax_compilation_cache_dir", str(folder))


def _set_up_streams() -> None:
    """Keeps a character that the terminal's encoding lacks, or a stray byte typed, from ending the run."""
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "surrogateescape")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def _escape_diagnostics() -> None:
    """Spells out control characters in every library's log lines and warnings, and in a traceback.

    Standard error itself cannot be filtered, because progress bars draw with those characters.
    """
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *args, **kwargs: escape_controls(format_warning(*args, **kwargs))
    logging.setLogRecordFactory(_EscapedRecord)
    sys.excepthook = lambda _kind, error, _frames: sys.stderr.write(_format_traceback(error))


class _EscapedRecord(logging.LogRecord):
    """Escaping the record also covers the handlers that other libraries install for themselves."""

    def getMessage(self) -> str:
        # A formatter asks for the message first, and then uses `exc_text` in place of its own traceback.
        if self.exc_info and self.exc_info[1] is not None:
            self.exc_text = _format_traceback(self.exc_info[1]).rstrip()
        return escape_controls(super().getMessage())


def _format_traceback(error: BaseException) -> str:
    return escape_controls("".join(traceback.format_exception(error)))
