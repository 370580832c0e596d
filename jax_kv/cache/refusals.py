"""The errors for rows that a compiled program refused. Under `jit` nothing can raise, and the flags stay."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_kv import checks
from jax_kv.cache.admission import LONGEST_ROW
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.keep import Refusals
from jax_kv.checks import on_host
from jax_kv.errors import CacheOverflowError

if TYPE_CHECKING:
    from jax_kv.cache.cache import KVCache


def raise_if_refused(before: "KVCache", after: "KVCache", chunk: Chunk, stores: bool = True) -> None:
    """Turns the flags of a compiled step into an error, unless the caller is being traced too."""
    if checks.is_traced(after):
        return
    flags = on_host(after.overflowed)
    if not flags.any():
        return
    counts = on_host(jax.tree.map(on_host, chunk).counts)
    refused = np.flatnonzero(flags & (counts > 0))
    if not refused.size:
        return
    row = refused[0]
    length = int(on_host(before.lengths)[row])
    if on_host(before.overflowed)[row]:
        cause = "it is frozen by an earlier overflow. Call resume(), reset() or put() first"
    elif before.ring and stores and length + int(counts[row]) > LONGEST_ROW:
        cause = f"a ring counts at most {LONGEST_ROW:,} tokens. reset() the row"
    elif before.ring:
        cause = (
            "their window reaches a key that was evicted. Use a smaller window (dropping n tokens with "
            "rewind or keep, or n + 1 queries that only read, need capacity >= window + n), or reset() the "
            "row"
        )
    else:
        cause = (
            f"they do not fit {_describe_room(before)}. Make room with rewind() or reset(), or use a larger "
            "cache"
        )
    action = f"take {counts[row]} more tokens" if stores else f"serve {counts[row]} queries"
    raise CacheOverflowError(f"Row {row}, at length {length}, cannot {action}: {cause}.")


def raise_if_not_put(cache: "KVCache", other: "KVCache", refused: Array) -> None:
    """`refused` marks the rows of `other` that `put` did not copy."""
    known = checks.concrete(refused)
    if known is None or not known.any():
        return
    row = int(known.argmax())
    hint = " Once it has evicted tokens, a ring fits only another ring." if other.ring else ""
    raise CacheOverflowError(
        f"Row {row} of other, at length {on_host(other.lengths)[row]}, does not fit "
        f"{_describe_room(cache)}.{hint}"
    )


def raise_if_not_kept(refusals: Refusals) -> None:
    """For a `keep` that was not traced."""
    refusals = jax.tree.map(on_host, refusals)
    if refusals.padding.any():
        raise ValueError(
            f"Row {refusals.padding.argmax()} had padding in its last step, so the marks do not line up with "
            "its last tokens. Pass that step's mask as real=."
        )
    if refusals.rope.any():
        raise ValueError(
            f"Row {refusals.rope.argmax()} holds keys that a layer has rotated with RoPE. These marks would "
            "move some, and later tokens would repeat their positions. Keep a branch of a tree "
            "(chunk_mask), drop the last tokens with rewind(), or give the layer your own positions=."
        )
    if refusals.pages.any():
        raise CacheOverflowError(
            f"Row {refusals.pages.argmax()} cannot move the tokens that it keeps: it shares their pages, and "
            "too few are free for copies. Make room with rewind() or reset(), or use a larger num_pages."
        )


def raise_for_positions(cache: "KVCache", chunk: Chunk, positions: Array, row: int) -> None:
    """For a row that cannot be rewound so that its tokens get these `positions`."""
    in_row = on_host(chunk.real) & on_host(chunk.broadcast_to_tokens(jnp.arange(chunk.batch)) == row)
    given = np.broadcast_to(on_host(positions), in_row.shape)[in_row]
    raise CacheOverflowError(
        "input_pos must be consecutive (in a tree, follow the depths) and start between 0 and the "
        f"row's length. Row {row} has length {on_host(cache.lengths)[row]} and got "
        f"{np.array2string(given, threshold=12)}."
    )


def _describe_room(cache: "KVCache") -> str:
    if cache.free_pages is None or checks.is_traced(cache):
        return f"capacity {cache.capacity}"
    return f"capacity {cache.capacity} with {cache.free_pages} free pages of {cache.page_size} tokens"
