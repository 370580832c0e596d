"""Environment variables that turn off a fast path, for a machine on which it misbehaves.

They change the compiled program, so JAX's persistent compilation cache never mixes them up.
"""

import functools
import os
from typing import NamedTuple

_MEANINGS = {"1": True, "true": True, "0": False, "false": False, "": False}


class Switches(NamedTuple):
    disable_dependent_launch: bool
    disable_hopper_prefill: bool
    default_to_xla: bool


VARIABLES = tuple(f"JAX_KV_{field.upper()}" for field in Switches._fields)


def read() -> Switches:
    """The switches of this process. They cannot change, because `jit` would go on using its old traces."""
    switches = _parse_all()
    for variable, now, before in zip(VARIABLES, switches, _parse_once(), strict=True):
        if now != before:
            raise RuntimeError(
                f"{variable} changed from {before:d} to {now:d} after jax_kv had used it, and functions that "
                "are compiled already would ignore that. Restart Python, and set it first."
            )
    return switches


def _parse(variable: str) -> bool:
    text = os.environ.get(variable, "")
    if text.lower() not in _MEANINGS:
        raise ValueError(f"{variable} must be 1, 0, true or false, got {text!r}. Correct it, or unset it.")
    return _MEANINGS[text.lower()]


def _parse_all() -> Switches:
    return Switches(*map(_parse, VARIABLES))


_parse_once = functools.cache(_parse_all)
