"""`append` and `keep` on the GPU's kernels, beside the oracle. No argument of theirs names a back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import internals
from tests.backends import GPU_KERNELS
from tests.core.helpers import poisoned, spoil_padding, tokens
from tests.core.pair import Pair

WIDTH = 19
on_the_kernels = pytest.mark.parametrize("implementation", [GPU_KERNELS], indirect=True)


class KernelPair(Pair):
    """`jit` would reuse the traces that other tests made of the methods, so it wraps them afresh."""

    def __init__(self, kind, rows, **changes):
        super().__init__(kind, rows, **changes)
        self._append = jax.jit(lambda cache, *arrays, **options: cache.append(*arrays, **options))
        self._keep = jax.jit(lambda cache, marks: cache.keep(marks, real=jnp.ones_like(marks)))

    def grow(self, rng, packed):
        """Most calls reach every layer, and the others leave the layers out of step."""
        cache = self.cache
        real = rng.random((cache.batch_size, WIDTH)) < rng.choice([0, 0.5, 1, 1], (cache.batch_size, 1))
        options = {"mask": real}
        if packed:
            options = {"cu_seqlens": np.cumsum([0, *real.sum(1)], dtype=np.int32)}
            real = np.arange(real.size)[None] < real.sum()
        shape = *real.shape, 1, cache.num_kv_heads, cache.head_dim
        for layer in self.layers if rng.random() < 0.7 else self.layers[-1:]:
            _, key, value = spoil_padding(
                tokens(rng, *shape, cache.dtype, cache.quantize, cache.value_dim), real
            )
            value = None if self.kind.get("values_in_keys") else value
            self.cache = self._append(self.cache, key, value, layer=layer, **options)
            self.oracle.append(key, value, layer=layer, **options)

    def keep(self, mask):
        self.cache = self._keep(self.cache, mask)
        self.oracle.keep(mask)


@on_the_kernels
@pytest.mark.parametrize(
    ("kind", "rows", "packed", "changes"),
    [
        ("paged wide int8 stacked", 4, False, {"num_pages": 6}),
        ("paged stacked", 35, True, {"num_kv_heads": 1, "num_pages": 35, "dtype": np.float32, "head_dim": 5}),
        ("paged", 3, True, {"num_kv_heads": 1, "num_pages": 6, "head_dim": 72, "value_dim": 568}),
        ("ring", 2, False, {"capacity": 12, "head_dim": 576, "value_dim": 512, "values_in_keys": True}),
    ],
    ids=["int8", "35 rows of float32", "joined", "mla ring"],
)
def test_forks_append_and_keep(implementation, kind, rows, packed, changes):
    """The pools are small, so rows are refused both pages and copies. The ring is shorter than a chunk."""
    rng = np.random.default_rng(0)
    pair = KernelPair(kind, rows, **changes)
    refusals = 0
    with internals.writing_with(implementation):
        for _ in range(6):
            pair.grow(rng, packed)
            pair.check()
            pair.apply("resume", np.ones(rows, bool))
            pair.grow(rng, packed)
            pair.apply("resume", np.ones(rows, bool))
            pair.apply("take", rng.integers(0, rows, rows))
            pair.keep(rng.random((rows, 14)) < rng.choice([0.3, 0.8, 1], (rows, 1)))
            pair.check()
            refusals += pair.cache.overflowed.sum()
            pair.apply("reset", np.asarray(pair.cache.overflowed))
    assert refusals or kind == "ring"


@on_the_kernels
@pytest.mark.parametrize(("forks", "refused"), [([0, 0, 1, 1], [0, 0, 0, 0]), ([0, 0, 0, 1], [0, 1, 1, 0])])
def test_layers_of_unequal_length_take_their_copies_in_turn(implementation, forks, refused):
    """Tokens move in the third page of one layer and the first of the other. Three pages are free."""
    rng = np.random.default_rng(0)
    pair = KernelPair("paged wide int8 stacked", 4, num_pages=6)
    for layer, count in enumerate([46, 14]):
        pair.store(rng, 70, mask=np.arange(70) < np.array([[count], [0], [0], [0]]), layer=layer)
    pair.apply("take", np.array(forks))
    with internals.writing_with(implementation):
        pair.keep(np.arange(14) != np.array([[2], [5], [3], [4]]))
    pair.check()
    assert pair.cache.overflowed.tolist() == refused


@on_the_kernels
def test_forks_append_and_keep_on_a_mesh(implementation):
    rng = np.random.default_rng(0)
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    pair = KernelPair("paged", 4, sharding=jax.NamedSharding(mesh, jax.P("data", None, "model")))
    # The mesh is of CPUs even where there is a card.
    with internals.writing_with("pallas_interpret" if implementation == "pallas" else implementation):
        pair.grow(rng, packed=False)
        pair.apply("take", np.array([1, 1, 3, 1]))
        pair.keep(rng.random((4, 14)) < 0.6)
        pair.grow(rng, packed=False)
    pair.check()
    assert pair.cache.lengths.min() > 0


@on_the_kernels
def test_a_ring_that_turns_by_more_than_its_spare_slots(implementation):
    pair = KernelPair("ring", 4).fill(np.random.default_rng(0), [70] * 4)
    with internals.writing_with(implementation):
        pair.keep(np.arange(70) >= np.array([[0], [25], [30], [50]]))
    pair.check()


@pytest.mark.kernel
def test_xla_stands_in_for_the_kernels_in_a_derivative():
    cache = poisoned(page_size=16, dtype=np.float32)
    marks = np.array([[False, True, True]] * 2)

    def kept(key):
        return cache.append(key, 2 * key).keep(marks).read()[1][:, :3, 0, 0]

    key = jnp.ones((2, 3, 1, 32))
    with internals.writing_with("pallas_interpret", by_default=True):
        _, tangent = jax.jvp(kept, [key], [key.cumsum(1)])
    assert tangent.tolist() == [[4, 6, 0]] * 2
