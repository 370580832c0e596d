"""`save_cache` and `load_cache`."""

import os
from typing import Unpack

import jax
import numpy as np
from safetensors import SafetensorError

from jax_kv import checks
from jax_kv.cache import atomic, file_format, refitting, transfer
from jax_kv.cache.cache import CacheOptions, KVCache, new_carrier, spec_of, state_of
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata
from jax_kv.cache.token_order import TokenOrder, held_entries


class LoadOptions(CacheOptions, total=False):
    """All the arguments of `KVCache.create`."""

    batch_size: int
    capacity: int
    num_kv_heads: int
    head_dim: int


def save_cache(path: str | os.PathLike[str], cache: KVCache) -> None:
    """Writes the cache's live tokens, lengths and flags to one safetensors file, replacing it atomically.

    If the cache is sharded over several processes, all must call this, and each writes the whole file.
    """
    _check_savable(cache)
    path = os.fsdecode(path)
    spec = spec_of(cache)
    state = state_of(cache)
    metadata = jax.tree.map(checks.on_host, state.metadata)
    order = _order_of(spec, metadata)
    contents = transfer.download(spec, state, order)
    with atomic.replacing(path) as temporary:
        try:
            file_format.write(temporary, spec, order, transfer.RowNotes.of(metadata), contents)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and is unchanged: {error}") from error


def load_cache(path: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> KVCache:
    """The cache that `save_cache` wrote, which goes on exactly as the original would.

    Args:
        options: Arguments of `KVCache.create` that replace the saved ones: `capacity`, `ring`, `page_size`,
            `num_pages`, `quantize`, `dtype` or `sharding`. None turns an option off. The other
            arguments must match the file.

    Raises:
        CacheOverflowError: The tokens do not fit these options.
        UnsupportedError: A newer release wrote the file.
        ValueError: The file is cut short, damaged or not a saved cache, or an option contradicts it.
    """
    path = os.fsdecode(path)
    with file_format.opened(path) as saved:
        spec, order = refitting.refit(path, saved.spec, saved.order, dict(options))
        contents = saved.read_contents()
    state = transfer.upload(spec, order, saved.notes, saved.spec, saved.order, contents)
    return KVCache(state, spec, new_carrier(state))


def _check_savable(cache: KVCache) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(
            f"cache must be a KVCache, got {type(cache).__name__}. Call save_cache(path, cache), with one "
            "cache for each file."
        )
    # A cache that a traced function closes over has real arrays, but reading them would be traced too.
    if checks.under_transformation(cache):
        raise TypeError(
            "save_cache writes a file, so it cannot run under jit, vmap or scan. Return the cache from the "
            "traced function, and save it outside."
        )
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(cache)):
        raise ValueError(
            "This cache was donated, or shares storage with one that was, so its tokens are gone. Save the "
            "cache that the step returned, or save before the step."
        )


def _order_of(spec: Spec, metadata: CacheMetadata) -> TokenOrder:
    lengths = np.asarray(metadata.lengths, np.int64).T
    if metadata.table is not None:
        return TokenOrder.paged(
            lengths, spec.slots, np.asarray(metadata.table)[held_entries(lengths, spec.slots)]
        )
    return TokenOrder.unpaged(lengths, np.asarray(metadata.oldest, np.int64).T if spec.ring else 0 * lengths)
