"""Runs the PTX that Mosaic GPU emits, in NumPy, with no GPU. See README.md."""

from typing import Any

from .cards import CARDS
from .errors import Deadlock, Fault, InFlight, Misuse, OutOfRange, Race, Unsupported

__all__ = [
    "CARDS",
    "Deadlock",
    "Fault",
    "InFlight",
    "Misuse",
    "OutOfRange",
    "Race",
    "Unsupported",
    "emulate",
]


def __getattr__(name: str) -> Any:
    """`emulate` needs private modules of JAX, so it is imported on first use. `cards` needs none."""
    if name != "emulate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .bridge import emulate

    return emulate
