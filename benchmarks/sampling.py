"""`sample` on a CPU, beside transformers' warpers with `torch.multinomial`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import torch
import transformers
from torch import Tensor

import jax_kv
from benchmarks.draw import Draw
from benchmarks.race import OURS, Bound, Race, Wanted, reason
from benchmarks.timing import medians, seconds_of

TRANSFORMERS = "transformers' warpers, torch.multinomial"
_DRAWS = Draw(8, top_k=50), Draw(8, top_p=0.9), Draw(8, top_k=50, top_p=0.9)
_CHECKED_CALLS = 16


def with_transformers(work: Draw, logits: Tensor) -> Tensor:
    """What transformers' `generate` does with a step's logits."""
    warpers = [transformers.TemperatureLogitsWarper(work.temperature)]
    warpers += [transformers.TopKLogitsWarper(work.top_k)] if work.top_k else []
    warpers += [transformers.TopPLogitsWarper(work.top_p)] if work.top_p else []
    for warp in warpers:
        logits = warp(None, logits)
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]


def _ours(work: Draw) -> Callable[[], np.ndarray]:
    """A call from Python, with no `jit` around it, that ends with its tokens on the host."""
    logits = jax.device_put(work.logits)
    keys = itertools.cycle(list(jax.random.split(jax.random.key(0), _CHECKED_CALLS)))
    return lambda: np.asarray(jax_kv.sample(logits, next(keys), **work.settings))


def _race(work: Draw, repeats: int) -> Race:
    torch.manual_seed(0)
    calls = {
        OURS: _ours(work),
        TRANSFORMERS: functools.partial(with_transformers, work, torch.tensor(work.logits)),
    }
    race = Race(work.title, {}, [Bound(TRANSFORMERS, OURS, at_least=3)])
    measures = {}
    for name, call in calls.items():
        try:
            work.check(name, np.stack([call() for _ in range(_CHECKED_CALLS)]))
            measures[name] = functools.partial(seconds_of, call)
        except AssertionError as error:
            race.absent[name] = reason(error)
    race.failed = OURS in race.absent
    race.seconds = medians(measures, repeats)
    return race


def races(repeats: int, wanted: Wanted, draws: Sequence[Draw] = _DRAWS) -> Iterator[Race]:
    return (_race(work, repeats) for work in draws if wanted(work.title))
