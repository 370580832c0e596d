"""A run of dependent steps on the device, and its wall time. Both frameworks are timed by this one method."""

import dataclasses
import statistics
from collections.abc import Callable

import jax

from benchmarks.timing import seconds_of
from benchmarks.workload import Workload

FLUSH_PASSES = 3  # Reads of the large array. They should last longer than the host takes to dispatch a chain.
_WARM_UPS = 2  # XLA records its CUDA graph during the first calls.


def on_card() -> bool:
    return jax.default_backend() == "gpu"


def large_array_size() -> int:
    """How many float32 numbers make an array far larger than the L2."""
    return 2**29 if on_card() else 2**10


def steps_for(work: Workload) -> int:
    """How many steps a chain has: more when they are short, as far as 8 GiB of caches allow.

    Each step has a cache to itself, so every step finds the L2 cold and the rows at their stated lengths.
    """
    if not on_card():
        return 2
    return max(4, min(48, 2**31 // work.live_bytes, 2**33 // work.cache_bytes)) if work.is_decode else 4


@dataclasses.dataclass(frozen=True)
class Chain:
    """Steps that each wait for the previous step's output. A chain holds its caches on the device."""

    steps: int
    run: Callable[[], object]  # Queues the steps, and waits for them.
    flush: Callable[[], Callable[[], object]]  # Queues reads of a large array. Its result waits for them.
    undo: Callable[[], object] = lambda: None  # Takes back what `run` appended.

    def warm_up(self) -> None:
        for _ in range(_WARM_UPS * on_card()):
            self.flush()
            self.run()
            self.undo()

    def wall_seconds(self, repeats: int) -> float:
        """A step's time. The host dispatches the chain during a flush, whose own time is subtracted."""
        times = []
        for _ in range(repeats):
            flush = seconds_of(lambda: self.flush()())
            times.append(seconds_of(lambda: (self.flush(), self.run())) - flush)
            self.undo()
        return statistics.median(times) / self.steps


@dataclasses.dataclass(frozen=True)
class Contestant:
    """`start` allocates the caches, checks the first step's answer, and gives the chain to time."""

    start: Callable[[], Chain]
    appends: bool = False  # Whether a step also writes its new tokens to the cache.
