"""Running the kernel on the CPU, in JAX's interpreter, with a check of every copy's range."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_lock = threading.Lock()  # The interpreter keeps its simulated memory in globals.
_strays: list[str] = []


def run(program: Callable[..., Any], *operands: Any) -> tuple[np.ndarray, ...]:
    operands = jax.tree.map(np.asarray, operands)
    with _lock, jax.default_device(jax.local_devices(backend="cpu")[0]):
        _strays.clear()
        results = tuple(np.asarray(result) for result in program(*operands))
        if _strays:
            raise IndexError(_strays[0])
    return results


def observe_copy(source: str, shape: tuple[int, ...], starts: list[int], sizes: tuple[int, ...]) -> None:
    """A copy out of range would give zeros here, but fault on a card.

    It is reported afterwards, because an error in a callback leaves the interpreter unusable.
    """
    if any(at < 0 or at + size > limit for at, size, limit in zip(starts, sizes, shape, strict=True)):
        _strays.append(f"The kernel copied {sizes} at {starts} from {source} of shape {shape}.")
