"""All that the core and parity tests know of the library's private parts. A refactor mends only this file."""

import dataclasses
from unittest import mock

import jax
import numpy as np

from jax_kv.attention import backward
from jax_kv.backends import dispatch
from jax_kv.backends.cpu.backend import CpuBackend as CpuBackend  # It takes an instruction set.
from jax_kv.backends.cpu.library import LIBRARY
from jax_kv.backends.fallback import WithFallback
from jax_kv.backends.xla import XlaBackend

INSTRUCTION_SETS = LIBRARY.instruction_sets  # The fastest first. It is empty if the kernel was not built.
LARGEST_BACKWARD_TILES_FROM = backward._TILES[0][0]  # The length of a sequence.


def holds_tokens(leaf):
    """Whether this leaf of a cache has its keys and values, or their scales."""
    return leaf.ndim == 5


def storage_of(cache):
    """The array of keys and values, `[pages, planes * layers, K, slots, D]`."""
    return max(filter(holds_tokens, jax.tree.leaves(cache)), key=lambda leaf: leaf.size)


def _name(path):
    return getattr(path[-1], "name", None)


def _leaf(cache, name):
    (leaf,) = (leaf for path, leaf in jax.tree.leaves_with_path(cache) if _name(path) == name)
    return np.asarray(leaf)


def page_table(cache):
    """Each row's pages in order, and then -1."""
    return _leaf(cache, "table").tolist()


def assert_pool_is_sound(cache):
    """Rows hold pages for their longest layer, the counts match the table, and every other page is free."""
    table = _leaf(cache, "table")
    references = _leaf(cache, "references")
    starts = np.arange(table.shape[1]) * cache.page_size
    np.testing.assert_array_equal(table >= 0, starts < _leaf(cache, "lengths").max(1)[:, None])
    np.testing.assert_array_equal(references, np.bincount(table[table >= 0], minlength=len(references)))
    assert sorted(_leaf(cache, "free")[: int(cache.free_pages)]) == np.flatnonzero(references == 0).tolist()


def set_ring_length(ring, length):
    """The ring as it would be after taking `length` tokens in each row."""
    numbers = {"lengths": length, "oldest": length - ring.capacity}
    return jax.tree.map_with_path(
        lambda path, leaf: np.full_like(leaf, numbers[_name(path)]) if _name(path) in numbers else leaf, ring
    )


def writing_with(implementation, by_default=False):
    """A context in which `append` and `keep` are traced for this back end, whatever the device."""
    backend = dispatch.create(implementation) if isinstance(implementation, str) else implementation
    backend = WithFallback(backend, XlaBackend()) if by_default else backend
    return mock.patch.object(dispatch, "choose_writer", return_value=backend)


def asks_for_batch_invariance(call):
    """Whether `call(implementation)` asks its back end for batch invariance."""
    requests = []

    @dataclasses.dataclass(frozen=True)
    class Recording(XlaBackend):
        def make_batch_invariant(self):
            requests.append(self)
            return self

    call(Recording())
    return bool(requests)


@dataclasses.dataclass(frozen=True)
class BackendWithoutFeatures(XlaBackend):
    features = frozenset()


def record_backward_tiles(monkeypatch):
    """A list that gains `(scores, whether a query sees any)` for each tile of varlen's backward pass."""
    visited = []
    differentiate = backward._differentiate

    def record(*arguments):
        jax.debug.callback(lambda seen: visited.append((seen.size, bool(seen.any()))), arguments[-1].seen)
        return differentiate(*arguments)

    monkeypatch.setattr(backward, "_differentiate", record)
    return visited
