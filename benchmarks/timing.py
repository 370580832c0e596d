"""Timing contestants against each other.

A *race* is one workload, done by several *contestants*: jax_kv in some setting, or a *peer*, which is another
library.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable

Measure = Callable[[], float]  # Does the work once, and returns the seconds that it took.
Wanted = Callable[[str], bool]  # Whether to run the race of that title.
OURS, XLA = "jax_kv", 'jax_kv, implementation="xla"'
MEMORY = "reading the live bytes once"  # The contestant that stands for the memory's bandwidth.
_ENOUGH = 0.85  # This share of the bandwidth meets a target that asks for more than all of it.
_PAUSE, _LONGEST_RUN = 0.05, 0.3  # Seconds.


@dataclasses.dataclass(frozen=True)
class Target:
    """The time of `over` divided by the time of `under` should be at least `least`, or at most `most`."""

    over: str
    under: str
    least: float | None = None
    most: float | None = None


@dataclasses.dataclass(frozen=True)
class DeviceTime:
    """What the profiler saw of one step on a GPU."""

    seconds: float  # The time for which some kernel or copy was running.
    launches: float
    cuda_graph: str  # "yes", "no" or "in part".
    kernels: dict[str, dict[str, float]]  # By name: launches in a step, and the mean seconds of one.


@dataclasses.dataclass
class Race:
    """One table of the report."""

    title: str
    seconds: dict[str, float]
    targets: list[Target] = dataclasses.field(default_factory=list)
    absent: dict[str, str] = dataclasses.field(default_factory=dict)  # Who did not take part, and why.
    live_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    live_tokens: int | None = None  # Set for the races that make up the plots.
    highlighted: tuple[str, ...] = ()  # The plot marks jax_kv's speed-up over the fastest of these.
    failed: bool = False  # jax_kv is among the absent, through an error or a wrong answer.
    notes: list[str] = dataclasses.field(default_factory=list)
    # The rest is for a GPU.
    appends: dict[str, bool] = dataclasses.field(default_factory=dict)
    device: dict[str, DeviceTime] = dataclasses.field(default_factory=dict)
    flops: int | None = None

    def verdicts(self) -> list[dict]:
        verdicts = []
        for target in self.targets:
            if {target.over, target.under} <= self.seconds.keys():
                ratio = float(self.seconds[target.over] / self.seconds[target.under])
                met = ratio >= target.least if target.most is None else ratio <= target.most
                by_bandwidth = not met and self._held_back_by_memory(target)
                outcome = {"ratio": ratio, "met": met or by_bandwidth, "by_bandwidth": by_bandwidth}
                verdicts.append(dataclasses.asdict(target) | outcome)
        return verdicts

    def share(self, name: str) -> float:
        """The unquantised live bytes that a contestant gets through in a second, over the memory's rate."""
        return self.live_bytes[name] / self.seconds[name] / (self.live_bytes[MEMORY] / self.seconds[MEMORY])

    def _held_back_by_memory(self, target: Target) -> bool:
        if target.least is None or MEMORY not in self.seconds:
            return False
        return self.share(target.over) * target.least > 1 and self.share(target.under) >= _ENOUGH


@dataclasses.dataclass
class Results:
    races: dict[str, Race] = dataclasses.field(default_factory=dict)  # By title.
    perplexities: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)  # By title.
    notes: list[str] = dataclasses.field(default_factory=list)


def reason(error: Exception) -> str:
    """An error in one line of a report."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleave(contestants: dict[str, Callable], turns: int, *, in_a_row: int = 1) -> dict[str, list]:
    """Each contestant's measurements, taken in turns so that the machine's drift affects all alike.

    A turn is a pause and then a run of calls. Without the pause, the threads of the framework that ran before
    would still be spinning, and take the cores from the next.
    """
    results: dict[str, list] = {name: [] for name in contestants}
    for _ in range(turns):
        for name, measure in contestants.items():
            time.sleep(_PAUSE)
            start = time.perf_counter()
            for _ in range(in_a_row):
                results[name].append(measure())
                if time.perf_counter() - start > _LONGEST_RUN:
                    break
    return results


def medians(contestants: dict[str, Measure], turns: int, in_a_row: int = 9) -> dict[str, float]:
    results = interleave(contestants, turns, in_a_row=in_a_row)
    return {name: statistics.median(times) for name, times in results.items()}
