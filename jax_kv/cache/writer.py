"""The parts of `KVCache.append` and `KVCache.keep` that touch storage, and that a back end may take over."""

from jax import Array

from jax_kv.cache import admission, keep, quantize, storage
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State


class Writer:
    """XLA's way, on one device's part of a cache. Pages take it loops, at which a GPU waits for the host."""

    def append(
        self, spec: Spec, state: State, layer: Array, chunk: Chunk, key: Array, value: Array | None
    ) -> State:
        """A step with no attention: stores the tokens of the rows that have room, and flags the others."""
        metadata, admitted = admission.admit_tokens(spec, state.metadata, layer, chunk, None, chunk.valid)
        layer = layer.clip(0, spec.layers - 1)
        stored, new = quantize.encode_chunk(spec, state.storage, layer, admitted.lengths, chunk, key, value)
        return storage.write_chunk(spec, State(stored, metadata), layer, admitted, chunk, new)

    def move(self, spec: Spec, state: State, targets: Array) -> tuple[State, Array]:
        """As `keep.move_tokens`."""
        return keep.move_tokens(spec, state, targets)
