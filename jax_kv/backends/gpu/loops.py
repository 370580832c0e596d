"""Loops that the bookkeeping kernels share."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu.warp.lanes import Lanes

Carry = TypeVar("Carry")


def take_turns(turn: Array, turns: int, count: Array | int, task: Callable[[Array], None]) -> None:
    """Of tasks `0 .. count - 1`, does those that fall to this warp: one in every `turns`."""
    pl.loop(0, lax.div(count - turn + turns - 1, turns))(lambda nth: task(turn + nth * turns))


def each_marked(lanes: Lanes, marks: Array, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Folds `step` over the marked lanes in order. `step` gets a vector that marks only its lane."""
    ranks = lanes.cumsum(marks)
    return lax.fori_loop(0, ranks.max(), lambda nth, carry: step(marks & (ranks == nth + 1), carry), carry)


def picked(vector: Array, this: Array) -> Array:
    """The element in the one lane that `this` marks, as a scalar."""
    return jnp.where(this, vector, 0).sum()
