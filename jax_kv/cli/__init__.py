"""The `jax-kv` command. `app.py` runs a command line, and each subcommand is a module with a `run`."""

from jax_kv.cli.app import main as main
