"""Converting a token's key and value to and from its *entry* in storage, `[planes, K, stored_dim]`.

The *parts* of an entry are its key and its value, each `[K, dim]` and unpadded. MLA's only part is the key.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache.quantize import Encoded, decode, encode
from jax_kv.cache.spec import Spec


def as_offsets(spec: Spec, first_keys: Array) -> Array:
    """The key offsets of rows that begin with these keys `[..., K, D]`: float32, finite and padded."""
    keys = lax.stop_gradient(first_keys).astype(jnp.float32)
    return _padded(spec, jnp.where(jnp.isfinite(keys), keys, 0))


def pack(spec: Spec, key: Array, value: Array | None, offsets: Array | None = None) -> Encoded:
    """Keys and values `[..., K, dim]` as entries in the cache's format. `offsets` broadcast to the keys."""
    key = _padded(spec, key.astype(spec.dtype))
    if value is None or spec.values_in_keys:
        return assemble(spec, [encode(key, spec.quantize, offsets)])
    value = _padded(spec, value.astype(spec.dtype))
    if spec.joined:
        return assemble(spec, [encode(key, spec.quantize, offsets), encode(value, spec.quantize)])
    if offsets is not None:  # Values get an offset of 0, which `encode` never subtracts.
        offsets = jnp.stack([offsets, jnp.zeros_like(offsets)], axis=-3)
    return encode(jnp.stack([key, value], axis=-3), spec.quantize, offsets)  # Stacked, for one GPU launch.


def unpack(spec: Spec, entries: Encoded, offsets: Array | None) -> tuple[Array, Array]:
    """The reverse of `pack`."""
    key_part, *value_part = parts_of(spec, entries)
    key = decode(key_part, spec.dtype, None if offsets is None else offsets[..., : spec.head_dim])
    return key, decode(value_part[0], spec.dtype) if value_part else key[..., : spec.value_dim]


def assemble(spec: Spec, parts: Sequence[Encoded]) -> Encoded:
    """Entries from parts that are in the cache's number format already."""
    padded = [part._replace(data=_padded(spec, part.data)) for part in parts]
    if spec.joined:
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1)[..., None, :, :], *padded)
    return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=-3), *padded)


def parts_of(spec: Spec, entries: Encoded) -> list[Encoded]:
    """The reverse of `assemble`."""

    def part(plane: int, nth: int, dim: int) -> Encoded:
        first = nth * spec.padded(spec.head_dim)
        scales = None if entries.scales is None else entries.scales[..., plane, :, nth : nth + 1]
        return Encoded(entries.data[..., plane, :, first : first + dim], scales)

    return [part(plane, *each) for plane in range(spec.planes) for each in enumerate(spec.joined_dims)]


def _padded(spec: Spec, vectors: Array) -> Array:
    dim = vectors.shape[-1]
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, spec.padded(dim) - dim)])
