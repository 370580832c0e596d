"""The `jax-kv` command."""

import os
import signal
import sys

from jax_kv.cli.options import parse

FAILED = 1
INTERRUPTED = 130  # What a shell reports for SIGINT and SIGPIPE.
CLOSED_PIPE = 141


def main() -> None:
    options = parse(sys.argv[1:])  # Help and mistakes need not wait for JAX.
    # Importing JAX takes seconds, in which Ctrl-C would print a traceback.
    handler = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    from jax_kv.cli import app

    signal.signal(signal.SIGINT, handler)
    app.main(options)
