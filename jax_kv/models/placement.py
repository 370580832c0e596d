"""Where a decoder's arrays lie on a mesh."""

import contextlib
import dataclasses

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_kv import checks


@dataclasses.dataclass(frozen=True)
class Placement:
    """Splits features over a mesh's "model" axis and rows over its "data" axis.

    What an axis does not divide stays whole on each device. With no mesh, nothing is placed.
    """

    mesh: Mesh | None

    def features(self, count: int) -> str | None:
        """The mesh axis that splits `count` heads, features or token ids, or None if they stay whole."""
        return self._axis("model", count)

    def cached_heads(self, count: int) -> str | None:
        """The mesh axis that splits a cache of `count` heads. With more devices, each head is replicated."""
        devices = self._devices("model")
        return "model" if devices > 1 and (count % devices == 0 or devices % count == 0) else None

    def rows(self, count: int) -> str | None:
        return self._axis("data", count)

    def sharding(self, *axes: str | None) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec(*axes))

    def context(self) -> contextlib.AbstractContextManager[object]:
        """Traces for this mesh, whether or not the caller has set it."""
        # Outside jit, an abstract mesh would have no devices to run on.
        if self.mesh is None or not checks.under_transformation():
            return contextlib.nullcontext()
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    def by_row(self, x: jax.Array, *later_axes: str | None) -> jax.Array:
        """`x` split by row, and in no other way unless `later_axes` say so."""
        if self.mesh is None:
            return x
        axes = self.rows(len(x)), *later_axes
        explicit = self.mesh.explicit_axes
        if explicit:
            return jax.reshard(x, self._layout(*(axis if axis in explicit else None for axis in axes)))
        return jax.lax.with_sharding_constraint(x, self._layout(*axes))

    def _layout(self, *axes: str | None) -> PartitionSpec | NamedSharding | None:
        """A `PartitionSpec` where a mesh is set, and a `NamedSharding` elsewhere."""
        return self.sharding(*axes) if jax.sharding.get_abstract_mesh().empty else PartitionSpec(*axes)

    def _axis(self, name: str, count: int) -> str | None:
        return name if self._devices(name) > 1 and count % self._devices(name) == 0 else None

    def _devices(self, axis: str) -> int:
        return 1 if self.mesh is None else self.mesh.shape.get(axis, 1)
