"""Chooses test cases from axes whose whole product would take days to compile, and their back ends."""

import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import pytest

from parity_tests.harness.devices import device, kernel
from tests.backends import NATIVE, SLOWER, resolve


def spread(axes: Mapping[str, Sequence[Any]], crossed: Sequence[str] = (), seed: int = 0) -> list[dict]:
    """Cases that hold every combination of the `crossed` axes, and every value of each other axis.

    The other axes' values are dealt to the cases like cards, with a shuffle before each round.
    """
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
    """On a CPU, the case cut to two decode steps, since the GPU kernels' interpreter is slow."""
    return case if device() == "cuda" else replace(case, steps=2, short_chunk=False)


def on_xla(cases: Iterable[Any], *marks: pytest.MarkDecorator) -> list:
    """Parameters `(case, implementation)`."""
    return [pytest.param(case, "xla", id=f"xla-{label(case)}", marks=marks) for case in cases]


def on_cpu_kernel(cases: Sequence[Any], *marks: pytest.MarkDecorator) -> list:
    """Each case on each instruction set. CI runs it on the fastest and on one other, which take turns.

    A run on a GPU has none of these parameters.
    """
    params = []
    for [name], native_marks, _ in NATIVE if device() == "cpu" else []:
        for nth, case in enumerate(cases):
            case_marks = [*marks, *native_marks]
            if name in SLOWER and name != SLOWER[nth % len(SLOWER)]:
                case_marks.append(pytest.mark.repeated)
            params.append(pytest.param(case, resolve(name), id=f"cpu-{name}-{label(case)}", marks=case_marks))
    return params


def on_gpu_kernel(cases: Iterable[Any], *marks: pytest.MarkDecorator) -> list:
    marks = (*marks, pytest.mark.kernel)
    return [pytest.param(case, kernel(), id=f"{kernel()}-{label(case)}", marks=marks) for case in cases]


def exhaustive_after(count: int, params: Sequence[Any]) -> list:
    """The same parameters, of which `make test` runs the first `count`. The others become exhaustive."""
    rest = [param._replace(marks=[*param.marks, pytest.mark.exhaustive]) for param in params[count:]]
    return [*params[:count], *rest]


def repeated_after(count: int, params: Sequence[Any]) -> list:
    """The same parameters, of which CI runs the first `count`. The others repeat a check made elsewhere."""
    marks = pytest.mark.exhaustive, pytest.mark.repeated
    return [*params[:count], *(param._replace(marks=[*param.marks, *marks]) for param in params[count:])]


def in_full_grid(cases: Sequence[Any]) -> list:
    """The cases on every back end, for `--grid=full` only."""
    backends = on_xla, on_cpu_kernel, on_gpu_kernel
    return [param for on_backend in backends for param in on_backend(cases, pytest.mark.full_grid)]


def on_every_backend(
    cover: Sequence[Any],
    gpu_kernel_cover: Sequence[Any],
    full: Sequence[Any],
    *,
    quick_on_cpu: int = 1,
    interpreted_in_ci: int = 0,
    every_instruction_set: bool = False,
) -> list:
    """`make test` runs the first case of `cover` on XLA, and the first `quick_on_cpu` on the CPU kernel.

    By default CI runs `cover` on XLA and on the fastest instruction set: `tests/kernel` emulates the GPU
    kernels, and above `attend` no code depends on the instruction set.
    """
    native = on_cpu_kernel(cover)
    return [
        *exhaustive_after(1, on_xla(cover)),
        *exhaustive_after(
            quick_on_cpu, native if every_instruction_set else repeated_after(len(cover), native)
        ),
        *repeated_after(interpreted_in_ci, on_gpu_kernel(gpu_kernel_cover, pytest.mark.exhaustive)),
        *in_full_grid(full),
    ]
