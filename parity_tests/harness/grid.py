"""Chooses cases from axes whose whole product would take days to compile."""

import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import pytest

from parity_tests.harness.devices import device, kernel
from tests.backends import NATIVE, resolve


def spread(axes: Mapping[str, Sequence[Any]], crossed: Sequence[str] = (), seed: int = 0) -> list[dict]:
    """Every combination of the `crossed` axes, and every value of the others, dealt in shuffled rounds."""
    combinations = list(itertools.product(*(axes[name] for name in crossed)))
    count = max(len(combinations), *map(len, axes.values()))
    rng = random.Random(seed)

    def deal(values: Sequence[Any]) -> list[Any]:
        return [value for _ in range(0, count, len(values)) for value in rng.sample(values, len(values))]

    dealt = {name: deal(values) for name, values in axes.items() if name not in crossed}
    return [
        dict(zip(crossed, combination, strict=True)) | {name: values[i] for name, values in dealt.items()}
        for i, combination in zip(range(count), itertools.cycle(combinations))
    ]


def label(case: Any) -> str:
    """A test id: the fields of a dataclass that differ from their defaults."""
    changed = {f.name: getattr(case, f.name) for f in fields(case) if getattr(case, f.name) != f.default}
    text = ",".join(name if value is True else f"{name}={value}" for name, value in changed.items())
    return text.replace("torch.", "").replace(" ", "").replace("'", "") or "default"


def brief(case: Any) -> Any:
    """The case with two decode steps where the kernel is interpreted, at half a second a step."""
    return case if device() == "cuda" else replace(case, steps=2, short_chunk=False)


def on_xla(cases: Iterable[Any], *marks: pytest.MarkDecorator) -> list:
    """Parameters `(case, implementation)`."""
    return [pytest.param(case, "xla", id=f"xla-{label(case)}", marks=marks) for case in cases]


def on_cpu_kernel(cases: Sequence[Any], *marks: pytest.MarkDecorator) -> list:
    """Once for each instruction set, unless the run takes place on a GPU."""
    return [
        pytest.param(case, resolve(name), id=f"cpu-{name}-{label(case)}", marks=[*marks, *its_marks])
        for [name], its_marks, _ in (NATIVE if device() == "cpu" else [])
        for case in cases
    ]


def on_kernel(cases: Iterable[Any], *marks: pytest.MarkDecorator) -> list:
    marks = (*marks, pytest.mark.kernel)
    return [pytest.param(case, kernel(), id=f"{kernel()}-{label(case)}", marks=marks) for case in cases]


def first(count: int, params: Sequence[Any]) -> list:
    """The same parameters, of which `make test` runs the first `count`. The others become exhaustive."""
    rest = [param._replace(marks=[*param.marks, pytest.mark.exhaustive]) for param in params[count:]]
    return [*params[:count], *rest]


def in_full_grid(cases: Sequence[Any]) -> list:
    return [each for on in (on_xla, on_cpu_kernel, on_kernel) for each in on(cases, pytest.mark.full_grid)]
