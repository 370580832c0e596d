"""The warp that a kernel's body is given on a card, and the loops in which warps and lanes share work."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu.warp import mma, ptx
from jax_kv.backends.gpu.warp.lanes import Grid, Lanes

Carried = TypeVar("Carried")


@dataclasses.dataclass(frozen=True)
class Warp:
    """32 threads that run a kernel's body together."""

    block: Array
    index: Array  # In its block.
    count: int  # The warps of a block.

    lanes = Lanes()
    grid = Grid
    score = staticmethod(mma.score)
    score_staged = staticmethod(mma.score_staged)
    accumulate = staticmethod(mma.accumulate)

    def share(self, tasks: int, task: Callable[[Array], None]) -> None:
        """Does this warp's part of the tasks `0 .. tasks - 1`, which the block does together."""
        for first in range(0, tasks, self.count):
            nth = self.index + first
            pl.when(first + self.count <= tasks or nth < tasks)(functools.partial(task, nth))

    def cover(self, own: Array | int, parts: int) -> Sequence[Array | int]:
        """The parts that this warp computes, of a sum to which `parts` warps each bring one: its `own`."""
        return [own]

    def commit_copies(self) -> None:
        """Makes a group of the copies started since the last group, even if there are none."""
        _issue("cp.async.commit_group;")

    def wait_for_copies(self, later: int) -> None:
        """Waits for each thread's own copies, except for those in the last `later` groups."""
        _issue(f"cp.async.wait_group {later};")

    def sync(self) -> None:
        """What one of the warp's threads did to memory before this, the others see after it."""
        _issue("bar.warp.sync 0xffffffff;")

    def sync_warpgroup(self) -> None:
        ptx.inline(lambda barrier: ptx.asm("bar.sync $0, 128;", barrier), ((self.index >> 2) + 1, ptx.SCALAR))

    def sync_block(self) -> None:
        _issue("bar.sync 0;")


def share_tasks(worker: Array, workers: int, tasks: Array | int, task: Callable[[Array], None]) -> None:
    """Of the tasks `0 .. tasks - 1`, does those that fall to this warp: one in every `workers`."""
    own_tasks = lax.div(tasks - worker + workers - 1, workers)
    pl.loop(0, own_tasks)(lambda nth: task(worker + nth * workers))


def fold_marked(
    lanes: Lanes, marks: Array, fold: Callable[[Array, Carried], Carried], carry: Carried
) -> Carried:
    """Calls `fold` for each marked lane in order, with a vector that marks only that lane."""
    ranks = lanes.cumsum(marks)
    return lax.fori_loop(0, ranks.max(), lambda nth, carry: fold(marks & (ranks == nth + 1), carry), carry)


def pick(vector: Array, this: Array) -> Array:
    """The element in the one lane that `this` marks, as a scalar."""
    return jnp.where(this, vector, 0).sum()


def _issue(text: str) -> None:
    ptx.inline(lambda: ptx.asm(text))
