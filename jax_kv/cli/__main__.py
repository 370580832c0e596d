"""`python -m jax_kv.cli`: the command, from a checkout with nothing installed."""

from jax_kv.cli import main

main()
