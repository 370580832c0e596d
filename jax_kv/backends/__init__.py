"""Attention over stored keys and values. `base.py` says what a back end is, and `dispatch.py` chooses one."""

from typing import Literal

# The back ends' names. They stand here, where JAX is not imported, so that `jax-kv --help` can list them.
Implementation = Literal["xla", "cpu", "pallas", "pallas_interpret"]
