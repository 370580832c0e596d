"""The `jax-kv` command. `options` parses a command line, and `app` gives it to its subcommand's module.

Importing JAX takes seconds, so this module and `options` do not, and help and mistakes are printed at once.
"""

import os
import signal
import sys

from jax_kv.cli.options import parse

FAILED = 1
INTERRUPTED = 130  # What a shell reports for SIGINT and SIGPIPE.
CLOSED_PIPE = 141


def main() -> None:
    # Ctrl-C during the imports would print a traceback.
    handler = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    options = parse(sys.argv[1:])
    from jax_kv.cli import app

    signal.signal(signal.SIGINT, handler)
    app.main(options)
