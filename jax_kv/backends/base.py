"""What a back end is, and what it is told about a call before it accepts."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax
from jax import Array, ShapeDtypeStruct
from jax.extend.backend import get_default_device
from jax.sharding import AbstractMesh, Mesh

from jax_kv import checks
from jax_kv.backends.calls import Call, FlashCall, FlashResults
from jax_kv.backends.operands import Attended, KeyRange, Scoring, Store
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State

Implementation = Literal["xla", "cpu", "pallas", "pallas_interpret"]
Unfused = Callable[..., Any]  # Takes a back end and a step's arrays, and does the step around its `attend`.


class Request(NamedTuple):
    """A call that is looking for a back end. Its arrays may be traced, or shapes alone."""

    query: Array | ShapeDtypeStruct
    store: Store
    mesh: Mesh | AbstractMesh | None = None  # Given if the call will run under `shard_map` over it.
    packed_rows: int | None = None  # Given if the query is packed: the number of rows that share it.
    batch_invariant: bool = False

    def device_kinds(self) -> set[str]:
        """The kinds of device that the arrays are known to lie on, or else the default device's kind."""
        kinds = {mesh.abstract_device.device_kind for mesh in self._meshes() if mesh.abstract_device}
        if isinstance(keys := self.store.keys, Array) and not checks.is_traced(keys):
            kinds |= {device.device_kind for device in keys.devices()}
        return kinds or {get_default_device().device_kind}

    def unsplittable(self) -> str | None:
        """A reason to decline, if the compiler would have to split a kernel over devices, which it cannot."""
        sizes = [mesh.shape[axis] for mesh in self._meshes() for axis in mesh.auto_axes + mesh.explicit_axes]
        if self.mesh is None and any(size > 1 for size in sizes):
            return (
                "the call spans several devices, but it is outside shard_map and the cache was not created "
                "with sharding="
            )
        return None

    def _meshes(self) -> list[AbstractMesh]:
        meshes = [jax.sharding.get_abstract_mesh()]
        if self.mesh is not None:
            meshes.append(self.mesh.abstract_mesh)
        arrays = [array for array in (self.query, self.store.keys) if isinstance(array, Array)]
        return meshes + [jax.typeof(array).sharding.mesh for array in arrays]


@runtime_checkable
class Backend(Protocol):
    """One way to compute attention. It is a frozen dataclass of its settings, and a static jit argument.

    Benchmarks and tests pass one as `implementation=` to choose those settings.
    """

    @property
    def name(self) -> Implementation: ...

    def declines(self, request: Request) -> str | None:
        """Why this back end cannot serve the request, or None if it can."""

    def batch_invariant(self) -> "Backend":
        """This back end, without any setting that lets a row's bits depend on the other rows."""

    def attend(self, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
        """Attention of `query` `[B, T, H, D]` over the stored keys that `key_range` shows it."""


@runtime_checkable
class WholeSteps(Protocol):
    """A back end that also does a step's bookkeeping and its append, to save launches.

    A step that it cannot fuse goes to `unfused`. A fused step must give the same result as `unfused`.
    """

    def step(
        self, spec: Spec, state: State, layer: Array, call: Call, unfused: Unfused
    ) -> tuple[Attended, State]: ...

    def flash_step(self, store: Store, call: FlashCall, unfused: Unfused) -> FlashResults: ...
