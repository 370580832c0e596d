"""Between a token's key and value, and the *entry* that storage holds for it: `[planes, K, stored_dim]`.

The *parts* of an entry are its key and its value, each `[K, dim]` and unpadded. MLA's only part is the key.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_kv.cache.formats import Encoded, decode, encode
from jax_kv.cache.spec import Spec


def pack(spec: Spec, key: Array, value: Array | None) -> Encoded:
    """Keys and values `[..., K, dim]`, as entries in the cache's format."""
    parts = [
        part.astype(spec.dtype) for part in ((key,) if value is None or spec.values_in_keys else (key, value))
    ]
    if spec.joined:
        return assemble(spec, [encode(part, spec.quantize) for part in parts])
    return encode(_padded(spec, jnp.stack(parts, axis=-3)), spec.quantize)  # Both in one GPU launch.


def unpack(spec: Spec, entries: Encoded) -> tuple[Array, Array]:
    """The reverse of `pack`."""
    parts = [decode(part, spec.dtype) for part in parts_of(spec, entries)]
    return parts[0], parts[-1][..., : spec.value_dim]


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
