"""Lets `jax.export` serialise a cache's pytree. Exported programs hold these names, so they never change."""

from jax import export

from jax_kv.cache import description
from jax_kv.cache.cache import KVCache
from jax_kv.cache.pages import Pool
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.state import CacheMetadata, State


def register() -> None:
    export.register_pytree_node_serialization(
        KVCache,
        serialized_name="jax_kv.KVCache",
        serialize_auxdata=lambda static: description.to_json(*static).encode(),
        deserialize_auxdata=lambda text: (description.from_json(text),),
        from_children=lambda static, children: KVCache(children[0], static[0], children[1]),
    )
    parts = {"state": State, "storage": Encoded, "metadata": CacheMetadata, "pool": Pool}
    for name, part in parts.items():
        export.register_namedtuple_serialization(part, serialized_name=f"jax_kv.KVCache.{name}")
