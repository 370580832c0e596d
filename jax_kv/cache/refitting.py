"""Fitting a saved cache to the options that `load_cache` was given, before any token is read."""

import dataclasses
import os
import warnings

import jax
import numpy as np
from jax.sharding import Mesh

from jax_kv import checks
from jax_kv.cache import description
from jax_kv.cache.addressing import pages_for
from jax_kv.cache.description import Options
from jax_kv.cache.spec import Spec, checked
from jax_kv.cache.token_order import TokenOrder
from jax_kv.errors import CacheOverflowError


def refit(path: str, saved: Spec, order: TokenOrder, named: Options) -> tuple[Spec, TokenOrder]:
    """The spec of the cache to make, and the tokens that it is to hold. Raises if they do not fit."""
    batch_size = order.lengths.shape[1]
    spec = _merged(path, saved, batch_size, named)
    if spec.ring:
        order = TokenOrder.unpaged(order.lengths, np.maximum(order.oldest, order.lengths - spec.capacity))
    else:
        _check_whole_rows_fit(path, spec, order)
        order = (
            order.repaged(spec.slots) if spec.page_size else TokenOrder.unpaged(order.lengths, order.oldest)
        )
    if num_pages := spec.num_pages:
        if "num_pages" not in named:
            spec = dataclasses.replace(
                spec, num_pages=max(_pool_like(saved, spec, batch_size), order.num_runs)
            )
        elif num_pages < order.num_runs:
            raise CacheOverflowError(
                f"The tokens of {path} do not fit {num_pages} pages of {spec.page_size}. Use "
                f"num_pages={order.num_runs} or more."
            )
    _check_memory(path, spec, batch_size)
    return spec, order


def _merged(path: str, saved: Spec, batch_size: int, named: Options) -> Spec:
    """The saved options, overridden by the `named`. Unless named, `num_pages` is `create`'s default."""
    options = description.options_of(saved) | {"num_pages": None, "batch_size": batch_size}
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
    spec = checked(description.spec_from(options), batch_size)
    in_file = _fixed_options(saved, batch_size)
    wanted = _fixed_options(spec, rows)
    for name in in_file:
        if in_file[name] != wanted[name]:
            hint = " Then select rows with take(), or put() them in a larger cache." * (name == "batch_size")
            raise ValueError(
                f"{path} has {name}={in_file[name]}, so it cannot be loaded with {name}={named.get(name)}. "
                f"Leave that option out.{hint}"
            )
    return spec


def _fixed_options(spec: Spec, batch_size: int) -> dict[str, int]:
    """The options that the tokens themselves fix."""
    fixed = {
        name: getattr(spec, name) for name in ("num_kv_heads", "head_dim", "value_dim", "values_in_keys")
    }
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


def _pool_like(saved: Spec, spec: Spec, batch_size: int) -> int:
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
    if (size := spec.storage_bytes(batch_size)) > (memory := _device_memory(spec)):
        raise ValueError(
            f"{path} would make a cache of {size // 2**30:,} GiB ({batch_size} rows of {spec.capacity:,} "
            f"tokens), too large for the {memory // 2**30:,} GiB of memory here. Name a smaller capacity or "
            "num_pages, or a sharding over more devices."
        )


def _device_memory(spec: Spec) -> int:
    """The bytes of all the devices that are to hold the cache. CPU devices share their host's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * (spec.sharding.mesh.size if spec.sharding else 1)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * jax.process_count()
