"""The results of the benchmarks.

A *race* is one workload, done by several *contestants*: jax_kv in some setting, or a *peer*, which is another
library. A *bound* is a limit on the ratio of two contestants' times, which the report shows beside the ratio.
"""

import dataclasses
from collections.abc import Callable

Wanted = Callable[[str], bool]  # Whether to run the race of that title.
OURS, XLA = "jax_kv", 'jax_kv, implementation="xla"'
MEMORY = "reading the live bytes once"  # The contestant that stands for the memory's bandwidth.
_NEAR_PEAK = 0.85  # This share of the bandwidth satisfies a bound that would need more than the bandwidth.


@dataclasses.dataclass(frozen=True)
class Bound:
    """A lower or an upper limit on the time of contestant `numerator` over the time of `denominator`."""

    numerator: str
    denominator: str
    at_least: float | None = None
    at_most: float | None = None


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
    bounds: list[Bound] = dataclasses.field(default_factory=list)
    absent: dict[str, str] = dataclasses.field(default_factory=dict)  # Who did not take part, and why.
    live_bytes: dict[str, int] = dataclasses.field(default_factory=dict)  # By contestant, in decode races.
    live_tokens: int | None = None  # Set for the races that make up the plots.
    highlighted: tuple[str, ...] = ()  # The plot marks jax_kv's speed-up over the fastest of these.
    failed: bool = False  # jax_kv raised an error or gave a wrong answer.
    notes: list[str] = dataclasses.field(default_factory=list)
    # The rest is for a GPU.
    appends: dict[str, bool] = dataclasses.field(default_factory=dict)  # Whether a time includes the append.
    device: dict[str, DeviceTime] = dataclasses.field(default_factory=dict)
    flops: int | None = None

    def verdicts(self) -> list[dict]:
        """Each bound whose two contestants ran, with their ratio and whether the bound holds."""
        verdicts = []
        for bound in self.bounds:
            if {bound.numerator, bound.denominator} <= self.seconds.keys():
                ratio = float(self.seconds[bound.numerator] / self.seconds[bound.denominator])
                holds = ratio >= bound.at_least if bound.at_most is None else ratio <= bound.at_most
                by_bandwidth = not holds and self._limited_by_bandwidth(bound)
                outcome = {"ratio": ratio, "holds": holds or by_bandwidth, "by_bandwidth": by_bandwidth}
                verdicts.append(dataclasses.asdict(bound) | outcome)
        return verdicts

    def share(self, name: str) -> float:
        """The unquantised live bytes that a contestant gets through in a second, over the memory's rate."""
        return self.live_bytes[name] / self.seconds[name] / (self.live_bytes[MEMORY] / self.seconds[MEMORY])

    def _limited_by_bandwidth(self, bound: Bound) -> bool:
        if bound.at_least is None or MEMORY not in self.seconds:
            return False
        out_of_reach = self.share(bound.numerator) * bound.at_least > 1
        return out_of_reach and self.share(bound.denominator) >= _NEAR_PEAK


@dataclasses.dataclass
class Results:
    races: dict[str, Race] = dataclasses.field(default_factory=dict)  # By title.
    perplexities: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)  # By title.
    notes: list[str] = dataclasses.field(default_factory=list)


def reason(error: Exception) -> str:
    """An error in one line of a report."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
