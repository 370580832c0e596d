"""Helpers for arrays whose types name mesh axes: explicit axes, or the manual axes of a `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, P, lax
from jax.sharding import NamedSharding

Tree = TypeVar("Tree")


def with_rows(array: Array, rows: P) -> Array:
    """Reshards the array so that explicit axes split only its first axis, as `rows` says."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.reshard(array, NamedSharding(mesh, rows)) if mesh.explicit_axes else array


def rows_of(array: Array) -> P:
    """The explicit axes that split an array's first axis."""
    return P(*jax.typeof(array).sharding.spec[:1])


def by_row(function: Callable[..., Tree], rows: Array) -> Callable[..., Tree]:
    """Leaves the partitioning of `function` to the compiler. Results are split by row as `rows` is."""

    def run(*args: Any) -> Tree:
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((rows, args))]
        mesh = next(
            (mesh for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if mesh.explicit_axes), None
        )
        if mesh is None:
            return function(*args)
        layout = NamedSharding(mesh, rows_of(rows))
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=layout)(*args)

    return run


def typed_for_loop(body: Callable[[Tree], Tree], carry: Tree, inputs: object) -> Tree:
    """Casts a loop's first carry to the shardings and varying axes that `body` returns, as JAX requires.

    `inputs` are the other arrays that the body reads.
    """
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((carry, inputs))]
    if not any(
        mesh.explicit_axes or mesh.manual_axes for mesh in (*meshes, jax.sharding.get_abstract_mesh())
    ):
        return carry
    leaves, structure = jax.tree.flatten(carry)
    for _ in leaves:  # Casting one leaf may change another leaf's type in the next pass.
        wanted = jax.make_jaxpr(body)(jax.tree.unflatten(structure, leaves)).out_avals
        before, leaves = leaves, [_cast(*pair) for pair in zip(leaves, wanted, strict=True)]
        if all(old is new for old, new in zip(before, leaves, strict=True)):
            break
    return jax.tree.unflatten(structure, leaves)


def _cast(array: Array, wanted: Any) -> Array:
    if wanted.sharding.mesh.explicit_axes and jax.typeof(array).sharding != wanted.sharding:
        array = jax.reshard(array, wanted.sharding)
    missing = wanted.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(missing), to="varying") if missing else array
