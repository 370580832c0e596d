"""Running a command line: the process's settings, the subcommand, and its exit status."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from jax_kv.cli import CLOSED_PIPE, FAILED, INTERRUPTED, chat, doctor, generate, terminal
from jax_kv.cli.options import parse

_COMMANDS = {"generate": generate.run, "chat": chat.run, "doctor": doctor.run}


def main(options: argparse.Namespace) -> None:
    """Sets up the process, which the library never does, and runs the command in it."""
    terminal.set_up_streams()
    terminal.escape_diagnostics()
    _keep_compiled_programs()
    status = _run(options)
    if status in (INTERRUPTED, CLOSED_PIPE):
        os._exit(status)  # A normal exit would wait for the compiler, and flush into the closed pipe.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs a command line, and gives its exit status."""
    return _run(parse(arguments))


def _run(options: argparse.Namespace) -> int:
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
        terminal.error(str(error) or type(error).__name__)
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
