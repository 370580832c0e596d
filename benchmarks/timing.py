"""Timing contestants against each other, and the ratios that are claimed of them."""

import dataclasses
import statistics
import time
from collections.abc import Callable

Measure = Callable[[], float]  # Does the work once, and returns the seconds that it took.


@dataclasses.dataclass(frozen=True)
class Target:
    """The time of `over` divided by the time of `under` should be at least `least`, or at most `most`."""

    over: str
    under: str
    least: float | None = None
    most: float | None = None


@dataclasses.dataclass
class Race:
    """One table of the report."""

    title: str
    seconds: dict[str, float]
    targets: list[Target] = dataclasses.field(default_factory=list)
    absent: dict[str, str] = dataclasses.field(default_factory=dict)  # Who did not take part, and why.
    live_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    live_tokens: int | None = None  # Set for the races that make up the plots.

    def verdicts(self) -> list[dict]:
        verdicts = []
        for target in self.targets:
            if {target.over, target.under} <= self.seconds.keys():
                ratio = float(self.seconds[target.over] / self.seconds[target.under])
                met = ratio >= target.least if target.most is None else ratio <= target.most
                verdicts.append({**dataclasses.asdict(target), "ratio": ratio, "met": met})
        return verdicts


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleave(contestants: dict[str, Callable], repeats: int, *, in_a_row: int = 1) -> dict[str, list]:
    """Everyone's measurements, taken in turns so that drift hits all alike.

    With `in_a_row`, only the last of that many counts: the threads of the framework that ran before go on
    spinning for a while, and take the cores from the next.
    """
    results: dict[str, list] = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, measure in contestants.items():
            results[name].append([measure() for _ in range(in_a_row)][-1])
    return results


def medians(contestants: dict[str, Measure], repeats: int) -> dict[str, float]:
    return {
        name: statistics.median(times) for name, times in interleave(contestants, repeats, in_a_row=3).items()
    }
