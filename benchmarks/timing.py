"""Timing a race's contestants from the host."""

import statistics
import time
from collections.abc import Callable

Measure = Callable[[], float]  # Does the work once, and returns the seconds that it took.
_PAUSE = 0.05  # Seconds before each turn.
_LONGEST_TURN = 0.3  # Seconds after which a turn makes no further call.


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleave(contestants: dict[str, Callable], turns: int, *, calls_a_turn: int = 1) -> dict[str, list]:
    """Each contestant's measurements, taken in turns so that the machine's drift affects all alike.

    A turn is a pause and then a run of calls. Without the pause, the threads of the framework that ran before
    would still be spinning, and take the cores from the next.
    """
    results: dict[str, list] = {name: [] for name in contestants}
    for _ in range(turns):
        for name, measure in contestants.items():
            time.sleep(_PAUSE)
            start = time.perf_counter()
            for _ in range(calls_a_turn):
                results[name].append(measure())
                if time.perf_counter() - start > _LONGEST_TURN:
                    break
    return results


def medians(contestants: dict[str, Measure], turns: int) -> dict[str, float]:
    results = interleave(contestants, turns, calls_a_turn=9)
    return {name: statistics.median(times) for name, times in results.items()}
