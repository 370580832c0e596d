"""Attention over stored keys and values, in xla.py, cpu/ and gpu/.

base.py says what a back end is. dispatch.py chooses one, within the environment's switches.py, and
fallback.py lets XLA stand in for a kernel that was chosen by default.
"""

from typing import Literal

# The back ends' names. They stand here, where JAX is not imported, so that `jax-kv --help` can list them.
Implementation = Literal["xla", "cpu", "pallas", "pallas_interpret"]
