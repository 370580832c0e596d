"""Each architecture's variant of the kernel in the interpreter: its results, and the tiles that it copies."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import jax_kv
from jax_kv.backends.mosaic import interpreter, tiles
from jax_kv.backends.mosaic.backend import InterpretedBackend
from tests.core.helpers import assert_close, poisoned, tokens
from tests.core.oracle import ListCache
from tests.kernel.absent_gpu import GPUS

pytestmark = pytest.mark.kernel


@pytest.fixture
def copies(monkeypatch):
    """Counts the copies of keys and of values by (matrix, first slot)."""
    seen, check = {"keys": collections.Counter(), "values": collections.Counter()}, interpreter.observe_copy

    def observe(source, shape, starts, sizes):
        check(source, shape, starts, sizes)
        seen[source][tuple(starts[:2])] += 1

    monkeypatch.setattr(interpreter, "observe_copy", observe)
    return seen


@pytest.mark.parametrize(
    ("gpu", "count", "dim", "expected"),
    [
        # Row 0 has 400 tokens before the call and a window of 200, row 1 has none to add, row 2 has 70.
        ("h100", 1, 64, {0: [192, 256, 320, 384], 2: [0, 64]}),
        ("a100", 16, 128, {0: list(range(192, 416, 32)), 2: [0, 32, 64]}),
        ("l4", 1, 256, {0: list(range(192, 401, 32)), 2: [0, 32, 64]}),
        # Row 0's two tiles of 16 tokens each see positions 201..415 and 217..431. Row 2's second is padding.
        ("b200", 32, 64, {0: [192, 256, 320, 384] * 2, 2: [0, 64]}),
    ],
)
def test_only_visible_tiles_are_loaded_once_for_each_query_tile(copies, gpu, count, dim, expected):
    kernel = InterpretedBackend(dataclasses.replace(GPUS[gpu], multiprocessors=2, interpreted=True))
    rng = np.random.default_rng(0)
    cache, oracle = poisoned(3, 2000, 1, dim), ListCache(3, 2000)
    for width, counts, implementation in [
        (400, [400, 300, 70], "xla"),
        (count, [count, 0, 16], kernel),
    ]:
        inputs, options = (
            tokens(rng, 3, width, 4, 1, dim),
            {"mask": np.arange(width) < np.c_[counts], "window": 200},
        )
        out, cache = jax_kv.attend(*inputs, cache, implementation=implementation, **options)
        assert_close(out, oracle.attend(*inputs, **options))
    jax.effects_barrier()
    for plane, source in enumerate(copies):
        wanted = [(2 * row + plane, slot) for row, slots in expected.items() for slot in slots]
        assert copies[source] == collections.Counter(wanted)


def test_many_blocks_with_little_to_do():
    """Most blocks get no work, and the few segments are merged in strips."""
    kernel = InterpretedBackend(dataclasses.replace(tiles.INTERPRETED, multiprocessors=12))
    five, mask = np.full((2, 3, 1, 64), 5, jax.numpy.bfloat16), np.array([[0, 0, 0], [1, 1, 1]])
    out, _ = jax_kv.attend(five, five, five, poisoned(head_dim=64), mask=mask, implementation=kernel)
    assert out[:, 2, 0].tolist() == [[0] * 64, [5] * 64]


@pytest.mark.parametrize(
    ("fault", "message"), [("no wait", "(?i)race|barrier"), ("no fence", "(?i)race"), ("page -1", "copied")]
)
def test_the_interpreter_catches_faults_and_works_afterwards(monkeypatch, fault, message):
    from jax_kv.backends.mosaic import arch
    from jax_kv.backends.operands import Store

    faulty = InterpretedBackend(dataclasses.replace(tiles.INTERPRETED, name=fault, multiprocessors=1))
    if fault == "page -1":
        monkeypatch.setattr(Store, "page", lambda self, row, *_: row - 1)
    else:
        monkeypatch.setattr(arch.AsyncCopies, "wait" if fault == "no wait" else "release", lambda *_: None)
    inputs = tokens(np.random.default_rng(0), 1, 1, 1, 1, 32)
    cache = jax.numpy.zeros((1, 1024, 1, 32), jax.numpy.bfloat16)

    def attend(kernel):
        return jax_kv.flash_attn_with_kvcache(inputs[0], cache, cache + 5, implementation=kernel)

    with pytest.raises(Exception, match=message):
        jax.block_until_ready(attend(faulty))
    monkeypatch.undo()
    assert (attend("pallas_interpret")[0] == 5).all()
