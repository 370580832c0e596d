"""`save_cache` and `load_cache`, fitting a saved cache to other options, and pickling."""

import dataclasses
import operator
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_kv import checks
from jax_kv.cache import file_format, transfer
from jax_kv.cache.cache import KVCache, from_state, spec_of, state_of
from jax_kv.cache.pages import pages_for
from jax_kv.cache.spec import CacheOptions, Spec, normalise
from jax_kv.cache.token_order import TokenOrder
from jax_kv.errors import CacheOverflowError


class LoadOptions(CacheOptions, total=False):
    """All the arguments of `KVCache.create`."""

    batch_size: int
    capacity: int
    num_kv_heads: int
    head_dim: int


def save_cache(path: str | os.PathLike[str], cache: KVCache) -> None:
    """Writes the cache's live tokens, lengths and flags to one safetensors file, replacing it atomically.

    Call it outside `jit`. It needs host memory for the live tokens. Only a save that is killed leaves a
    hidden temporary file behind.

    If the cache is sharded over several processes, all must call this, and each writes the whole file.
    """
    _check_savable(cache)
    file_format.write(os.fsdecode(path), transfer.download(spec_of(cache), state_of(cache)))


def load_cache(path: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> KVCache:
    """The cache that `save_cache` wrote, which goes on exactly as the original would.

    Call it outside `jit`. It needs host memory for the live tokens. A mesh comes back on the devices with the
    same ids, or else on the first devices, or else on one device with a warning.

    Args:
        options: Arguments of `KVCache.create` that replace the saved ones: `capacity`, `ring`, `page_size`,
            `num_pages`, `quantize`, `dtype` or `sharding`. None turns an option off. The other
            arguments must match the file. With a new `page_size`, rows share each new page whose old pages
            they all shared. While `quantize` stays, so do the codes; otherwise the tokens are as if they were
            read, cast and appended.

    Raises:
        CacheOverflowError: The tokens do not fit these options.
        UnsupportedError: A newer release wrote the file.
        ValueError: The file is cut short, damaged or not a saved cache, or an option contradicts it.
    """
    path = os.fsdecode(path)
    with file_format.open_file(path) as saved:
        spec, order = _refit(path, saved.spec, saved.order, options)
        snapshot = saved.read()
    return from_state(spec, transfer.upload(spec, order, snapshot))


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


def _refit(path: str, saved: Spec, order: TokenOrder, named: Mapping[str, object]) -> tuple[Spec, TokenOrder]:
    """The spec of the cache to make, and the tokens that it is to hold. Raises before any token is read."""
    batch_size = order.lengths.shape[1]
    spec = _merge_options(path, saved, batch_size, named)
    if spec.ring:
        order = TokenOrder.from_rows(order.lengths, np.maximum(order.oldest, order.lengths - spec.capacity))
    else:
        _check_whole_rows_fit(path, spec, order)
        order = (
            order.repage(spec.slots) if spec.page_size else TokenOrder.from_rows(order.lengths, order.oldest)
        )
    if spec.num_pages and "num_pages" not in named:
        num_pages = max(_scale_pool(saved, spec, batch_size), order.num_runs)
        spec = dataclasses.replace(spec, num_pages=num_pages)
    if spec.num_pages and spec.num_pages < order.num_runs:
        raise CacheOverflowError(
            f"The tokens of {path} do not fit {spec.num_pages} pages of {spec.page_size}. Use "
            f"num_pages={order.num_runs} or more."
        )
    _check_memory(path, spec, batch_size)
    return spec, order


def _merge_options(path: str, saved: Spec, batch_size: int, named: Mapping[str, object]) -> Spec:
    """The saved options, overridden by the `named`. Unless named, `num_pages` is `create`'s default."""
    options = saved.to_options() | {"num_pages": None, "batch_size": batch_size}
    if unknown := sorted(named.keys() - options.keys()):
        raise TypeError(f"load_cache has no option {unknown[0]!r}. It takes {', '.join(sorted(options))}.")
    # Naming one of two kinds that do not combine turns the other off.
    if named.get("ring"):
        options["page_size"] = None
    if named.get("page_size"):
        options["ring"] = False
    if "sharding" not in named and saved.sharding and not isinstance(saved.sharding.mesh, Mesh):
        warnings.warn(
            f"{path} was sharded over a mesh of {saved.sharding.mesh.size} devices, which cannot be made "
            f"from the {jax.device_count()} here, so it is loaded on one. Pass sharding= to choose.",
            stacklevel=4,
        )
        options["sharding"] = None
    options |= named
    if options["ring"] is None:
        options["ring"] = False
    rows = checks.size("batch_size", options.pop("batch_size"))
    spec = normalise(Spec.from_options(options), batch_size)
    in_file = _list_fixed_options(saved, batch_size)
    wanted = _list_fixed_options(spec, rows)
    for name in in_file:
        if in_file[name] != wanted[name]:
            hint = " Then select rows with take(), or put() them in a larger cache." * (name == "batch_size")
            raise ValueError(
                f"{path} has {name}={in_file[name]}, so it cannot be loaded with {name}={named.get(name)}. "
                f"Leave that option out.{hint}"
            )
    return spec


def _list_fixed_options(spec: Spec, batch_size: int) -> dict[str, int]:
    """The options that the tokens themselves fix."""
    names = "num_kv_heads", "head_dim", "value_dim", "values_in_keys"
    fixed = {name: getattr(spec, name) for name in names}
    return fixed | {"batch_size": batch_size, "num_layers": spec.layers}


def _check_whole_rows_fit(path: str, spec: Spec, order: TokenOrder) -> None:
    evicted = order.oldest.max(0)
    lengths = order.lengths.max(0)
    if evicted.any():
        raise CacheOverflowError(
            f"Row {evicted.argmax()} of {path} has evicted its first {evicted.max()} tokens, so it does not "
            "fit any cache but a ring. Load it with ring=True."
        )
    if lengths.max() > spec.capacity:
        raise CacheOverflowError(
            f"Row {lengths.argmax()} of {path}, at length {lengths.max()}, does not fit capacity "
            f"{spec.capacity}. Use capacity={lengths.max()} or more."
        )


def _scale_pool(saved: Spec, spec: Spec, batch_size: int) -> int:
    """The `num_pages` that corresponds to the saved pool.

    A pool of the default size gets the new default. Any other pool keeps its size in tokens, and keeps room
    for every row if it had that room.
    """
    saved_default = batch_size * saved.pages_a_row
    new_default = batch_size * spec.pages_a_row
    if not saved.num_pages or saved.num_pages == saved_default:
        return new_default
    same_tokens = pages_for(saved.num_pages * saved.slots, spec.slots)
    return max(same_tokens, new_default) if saved.num_pages > saved_default else same_tokens


def _check_memory(path: str, spec: Spec, batch_size: int) -> None:
    """Checked ahead, since a host may grant any allocation and kill the process when it is touched."""
    size = spec.storage_bytes(batch_size)
    memory = _measure_memory(spec)
    if size > memory:
        raise ValueError(
            f"{path} would make a cache of {size // 2**30:,} GiB ({batch_size} rows of {spec.capacity:,} "
            f"tokens), too large for the {memory // 2**30:,} GiB of memory here. Name a smaller capacity or "
            "num_pages, or a sharding over more devices."
        )


def _measure_memory(spec: Spec) -> int:
    """The bytes of all the devices that are to hold the cache. CPU devices share their host's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * (spec.sharding.mesh.size if spec.sharding else 1)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * jax.process_count()


def to_pickled(cache: KVCache) -> bytes | list[KVCache] | dict[str, object]:
    """A saved file's bytes, so that tokens which the cache has forgotten stay out of the pickle.

    A stack of caches is pickled as its members, and a tree that holds no tokens as its fields.
    """
    leaves = jax.tree.leaves(cache)
    if not leaves or not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
        return vars(cache)
    if min(leaf.ndim for leaf in leaves) > 1:  # A single cache has a vector with an entry for each row.
        return [jax.tree.map(operator.itemgetter(nth), cache) for nth in range(len(leaves[0]))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache.safetensors")
        save_cache(path, cache)
        return path.read_bytes()


def from_pickled(pickled: object) -> dict[str, object]:
    """The fields of the cache that `to_pickled` was given."""
    if isinstance(pickled, dict):
        return pickled
    if isinstance(pickled, list):
        return vars(jax.tree.map(lambda *members: jnp.stack(members), *pickled))
    assert isinstance(pickled, bytes)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache.safetensors")
        path.write_bytes(pickled)
        return vars(load_cache(path))
