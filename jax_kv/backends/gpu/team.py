"""The warps that share stages: one warp alone, or all the warps of a block."""

import dataclasses
from collections.abc import Callable

from jax import Array, lax

from jax_kv.backends.gpu.warp.warp import Warp


@dataclasses.dataclass(frozen=True)
class Team:
    """A team as one of its warps sees it.

    Its warps divide the queries among them. Where a head is too wide for one warp's registers, several
    neighbours hold the same queries, and divide the features.
    """

    warp: Warp
    size: int
    feature_parts: int = 1

    @property
    def member(self) -> Array | int:
        """The warp's number in the team."""
        return 0 if self.size == 1 else self.warp.index

    @property
    def query_part(self) -> Array | int:
        return self.member if self.feature_parts == 1 else lax.div(self.member, self.feature_parts)

    @property
    def feature_part(self) -> Array | int:
        return 0 if self.feature_parts == 1 else lax.rem(self.member, self.feature_parts)

    def share(self, tasks: int, task: Callable[[Array | int], None]) -> None:
        """Does this warp's part of the tasks `0 .. tasks - 1`."""
        if self.size > 1:
            self.warp.share(tasks, task)
            return
        for nth in range(tasks):
            task(nth)

    def sync(self) -> None:
        if self.size > 1:
            self.warp.sync_block()
        else:
            self.warp.sync()
