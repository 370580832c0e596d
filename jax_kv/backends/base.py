"""What a back end is, and what it is told about a call before it accepts."""

import abc
from collections.abc import Set
from typing import ClassVar, NamedTuple, Self

from jax import Array, ShapeDtypeStruct
from jax.extend.backend import get_default_device
from jax.sharding import AbstractMesh

from jax_kv import checks, sharding
from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.step import Cache, Call, StepCache, run_step
from jax_kv.attention.visibility import Visibility
from jax_kv.backends import Implementation
from jax_kv.cache.storage import Store
from jax_kv.cache.writer import Writer


class Workload(NamedTuple):
    """A call that is looking for a back end. Its arrays may be traced, or shapes alone."""

    query: Array | ShapeDtypeStruct
    store: Store
    mesh: sharding.AnyMesh | None = None  # Given if the call will run under `shard_map` over it.
    packed_rows: int | None = None  # Given if the query is packed: the number of rows that share it.
    batch_invariant: bool = False
    features: frozenset[str] = frozenset()  # Those of the call's `Scoring`, and of its cache's `Spec`.
    by_default: bool = False  # The caller named no back end, so another may serve.

    def device_kinds(self) -> set[str]:
        """The kinds of device that the arrays are known to lie on, or else the default device's kind."""
        kinds = {mesh.abstract_device.device_kind for mesh in self._meshes() if mesh.abstract_device}
        keys = self.store.keys
        if isinstance(keys, Array) and not checks.is_traced(keys):
            kinds |= {device.device_kind for device in keys.devices()}
        return kinds or {get_default_device().device_kind}

    def splitting_obstacle(self) -> str | None:
        """A reason to decline, if the compiler would have to split a kernel over devices, which it cannot."""
        sizes = [mesh.shape[axis] for mesh in self._meshes() for axis in mesh.auto_axes + mesh.explicit_axes]
        if self.mesh is None and any(size > 1 for size in sizes):
            return (
                "the call spans several devices, but it is outside shard_map and the cache was not created "
                "with sharding="
            )
        return None

    def _meshes(self) -> list[AbstractMesh]:
        meshes = sharding.meshes_of(self.query, self.store.keys)
        return meshes if self.mesh is None else [*meshes, self.mesh.abstract_mesh]


class Backend(Writer, abc.ABC):
    """One way to compute attention. It defines `attend` and `find_obstacle`; the other methods have defaults.

    A back end is a frozen dataclass of its settings, and a static argument of `jit`. Benchmarks and tests
    pass an instance as `implementation=` to choose those settings. As a `Writer`, it may also override how
    `KVCache.append` and `KVCache.keep` change storage.
    """

    name: ClassVar[Implementation]
    platform: ClassVar[str | None] = None  # The only platform that it compiles for, as JAX names it.
    exportable: ClassVar[bool] = True  # Whether it can be a part of a program that `jax.export` saves.
    # The `Scoring.features` and `Spec.features` that it knows, or None for all. It is never given another, so
    # a new option runs on XLA until a kernel has been taught it.
    features: ClassVar[Set[str] | None] = frozenset()

    @abc.abstractmethod
    def attend(self, query: Array, store: Store, visibility: Visibility, scoring: Scoring) -> Attended:
        """Attention of `query` `[B, T, H, D]` over the stored keys that it sees. Padding may get anything."""

    @abc.abstractmethod
    def find_obstacle(self, workload: Workload) -> str | None:
        """Why this back end cannot serve the workload, as on another kind of device, or None if it can."""

    def make_batch_invariant(self) -> Self:
        """This back end, without any setting that lets a row's bits depend on the other rows."""
        return self

    def fuses(self, cache: StepCache, call: Call) -> bool:
        """Whether `step` does this step in a way of its own, rather than around `attend`."""
        return False

    def step(self, cache: Cache, call: Call) -> tuple[Attended, Cache]:
        """A whole step. A back end may fuse the stages, as long as the results are the same."""
        return run_step(self.attend, cache, call)
