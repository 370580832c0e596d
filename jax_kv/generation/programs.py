"""Generation outside `jit`: where its arrays are placed, and the compiled programs that the host runs."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.stages import Wrapped

from jax_kv.cache.stepping import lengths_between_steps
from jax_kv.generation import advance
from jax_kv.generation.advance import FAILED, Carry, Draw, Origin, Progress, Rules
from jax_kv.generation.logits_fn import KEPT_PROGRAMS, Binder
from jax_kv.generation.model import KEPT_MODELS, AnyArray, Structure, trace_vocab_size
from jax_kv.generation.request import Occupancy
from jax_kv.generation.sampling import History

Tree = TypeVar("Tree")
Layouts = tuple[tuple[tuple[int, ...], Sharding], ...]  # Each array's shape and sharding.


class Programs:
    """The programs for one structure and one layout of its arrays. It holds no array, so it can be kept.

    `replicated` is the sharding of everything else: a whole copy on each device that holds those arrays.
    """

    def __init__(
        self, structure: Structure, weight_layouts: Layouts, buffer_layouts: Layouts, replicated: Sharding
    ) -> None:
        self.structure = structure
        self.replicated = replicated
        self.weight_shardings = [sharding for _, sharding in weight_layouts]
        self.buffer_shardings = [sharding for _, sharding in buffer_layouts]
        self._vocab_size: int | None = None
        self._compiled_shapes: set[tuple[int, ...]] = set()

        def feed(
            weights: list[Array], buffers: list[Array], progress: Progress, tokens: Array, mask: Array
        ) -> tuple[list[Array], Progress, Array | None]:
            carry = advance.feed(structure, weights, Carry(buffers, progress), tokens, mask)
            return carry.buffers, carry.progress, carry.logits

        def finish(buffers: list[Array], origin: Origin, progress: Progress) -> list[Array]:
            return advance.finish(structure, buffers, origin, progress, freeze=False)

        def measure(buffers: list[Array]) -> list[tuple[Array, Array, Array | None]]:
            caches = structure.caches(buffers)
            return [(lengths_between_steps(cache), cache.overflowed, cache.free_pages) for cache in caches]

        # With every sharding named, a step's outputs can be its next inputs without a new compilation,
        # whether or not the first inputs were committed to their devices.
        buffers = self.buffer_shardings
        self._feed = jax.jit(
            feed,
            donate_argnums=1,
            in_shardings=(self.weight_shardings, buffers, replicated, replicated, replicated),
            out_shardings=(buffers, replicated, replicated),
        )
        self._finish = jax.jit(finish, donate_argnums=0, out_shardings=buffers)
        self._measure = jax.jit(measure, in_shardings=(buffers,), out_shardings=replicated)

    def feed(self, weights: list[Array], carry: Carry, tokens: AnyArray, mask: AnyArray) -> Carry:
        """`advance.feed` without waiting. It keeps no old logits, so every prompt ends in the last chunk."""
        buffers, progress, logits = self._feed(weights, carry.buffers, carry.progress, tokens, mask)
        return Carry(buffers, progress, logits, carry.history)

    def finish(self, carry: Carry, origin: Origin, progress: Progress) -> Carry:
        """`advance.finish`, for an origin and a progress that are on the host."""
        origin = Origin(self.place(origin.lengths), origin.state, self.place(origin.prompt_sizes))
        return carry._replace(buffers=self._finish(carry.buffers, origin, self.place(progress)))

    def place(self, tree: Tree) -> Tree:
        """Puts values where the model runs, whole on each device."""
        return jax.device_put(tree, self.replicated)

    def bring(self, arrays: Sequence[AnyArray]) -> list[Array]:
        """Places the arrays that are not on the model's devices. The others stay split as they are."""
        devices = self.replicated.device_set
        return [
            array if array.sharding.device_set == devices else self.place(array)
            for array in _commit(arrays, self.replicated)
        ]

    def measure(self, buffers: list[Array]) -> list[Occupancy]:
        """Describes each `KVCache`, waiting for the device."""
        caches = self.structure.caches(buffers)
        measures = jax.device_get(self._measure(buffers))
        return [
            Occupancy(
                lengths=lengths,
                overflowed=overflowed,
                limit=None if cache.ring else cache.capacity,
                page_size=cache.page_size,
                free_pages=int(free_pages or 0),
            )
            for cache, (lengths, overflowed, free_pages) in zip(caches, measures, strict=True)
        ]

    def find_vocab_size(self, weights: list[Array], buffers: list[Array], batch: int) -> int:
        if self._vocab_size is None:
            self._vocab_size = trace_vocab_size(
                self.structure, weights, buffers, *self._make_chunk((batch, 1))
            )
        return self._vocab_size

    def compile_feed(self, weights: list[Array], carry: Carry, shape: tuple[int, ...]) -> None:
        """Does the slow part of a first `feed` of this shape. It consumes nothing, so Ctrl-C may end it."""
        if shape not in self._compiled_shapes:
            self._feed.lower(weights, carry.buffers, carry.progress, *self._make_chunk(shape)).compile()
            self._compiled_shapes.add(shape)

    def _make_chunk(self, shape: tuple[int, ...]) -> tuple[AnyArray, AnyArray]:
        return self.place((np.zeros(shape, np.int32), np.ones(shape, bool)))


_get_programs = functools.lru_cache(maxsize=KEPT_MODELS)(Programs)


def prepare(
    structure: Structure, weights: Sequence[AnyArray], buffers: Sequence[AnyArray]
) -> tuple[Programs, list[Array], list[Array]]:
    """Gives the programs for a model and its cache, and the weights and buffers as those take them."""
    replicated = _find_replicated_sharding([*weights, *buffers])
    device_weights = _commit(weights, replicated)
    device_buffers = _commit(_copy_repeats(buffers), replicated)
    programs = _get_programs(structure, _layouts_of(device_weights), _layouts_of(device_buffers), replicated)
    return programs, device_weights, device_buffers


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def jit_draw(bind: Binder | None, replicated: Sharding) -> Wrapped:
    """`advance.draw` as a program that all models share. If any row fails, no row's token is to be fed.

    So the step that raises leaves the cache as it was, though a ring could not take a token back.
    """

    def draw(
        arrays: list[AnyArray], rules: Rules, logits: Array, progress: Progress, history: History
    ) -> tuple[Draw, History]:
        drawn, history = advance.draw(bind, arrays, rules, logits, progress, history)
        mask = drawn.mask & jnp.all(drawn.progress.status != FAILED)
        return drawn._replace(mask=mask), history

    return jax.jit(
        draw,
        donate_argnums=4,
        in_shardings=(None, replicated, replicated, replicated, replicated),
        out_shardings=replicated,
    )


def _layouts_of(arrays: list[Array]) -> Layouts:
    return tuple((array.shape, array.sharding) for array in arrays)


def _commit(arrays: Sequence[AnyArray], replicated: Sharding) -> list[Array]:
    """Places each array that is committed to no device, since JAX would move it again at every step."""
    return [
        array
        if isinstance(array, Array) and (array.committed or array.sharding == replicated)
        else jax.device_put(array, replicated)
        for array in arrays
    ]


def _copy_repeats(buffers: Sequence[AnyArray]) -> list[AnyArray]:
    """Copies arrays that stand twice, as in `[cache] * layers`, since each can be donated only once."""
    last = {id(buffer): index for index, buffer in enumerate(buffers)}
    return [buffer if last[id(buffer)] == index else jnp.copy(buffer) for index, buffer in enumerate(buffers)]


def _find_replicated_sharding(arrays: list[AnyArray]) -> Sharding:
    """A sharding that gives a whole copy to every device, and so to every host, that these arrays are on."""
    on_devices = [array for array in arrays if isinstance(array, Array)] or [jax.device_put(0)]
    widest = max(on_devices, key=lambda array: (array.sharding.num_devices, array.committed)).sharding
    return NamedSharding(widest.mesh, PartitionSpec()) if isinstance(widest, NamedSharding) else widest
