"""Running on a mesh, whatever the type of its axes.

On an *automatic* axis the compiler decides how arrays are split. On an *explicit* axis an array's type says
so, and JAX refuses any gather, scatter or reshape whose result could be split in more than one way. Inside
`shard_map` an axis is *manual*, and an array's type says whether it *varies* from device to device.

Wherever a function takes `specs`, they are a `PartitionSpec` for each array, or a prefix of that tree.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

Tree = TypeVar("Tree")
Result = TypeVar("Result")
AnyMesh = Mesh | AbstractMesh
MeshAxes = str | tuple[str, ...] | None  # One entry of a `PartitionSpec`.


def axis_names(entry: MeshAxes) -> tuple[str, ...]:
    """The names in the entry, always as a tuple."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def split_of(array: Array) -> P:
    """The explicit mesh axes that split each axis of the array, with None for an axis that is whole."""
    return jax.typeof(array).sharding.spec


def row_split_of(array: Array) -> P:
    """The explicit mesh axes that split the array's first axis."""
    return P(*split_of(array)[:1])


def reshard(array: Array, spec: P) -> Array:
    """Splits the array over its mesh's explicit axes as `spec` says, if there are any."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.reshard(array, NamedSharding(mesh, spec)) if mesh.explicit_axes else array


def to_shardings(mesh: AnyMesh | None, specs: Tree) -> Tree | None:
    """A `NamedSharding` for each of the `specs`, or None if there is no mesh."""
    return None if mesh is None else jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def meshes_of(*trees: object) -> list[AbstractMesh]:
    """The meshes that the arrays' types name, then the mesh that the caller has set."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, Array)]
    return [*(jax.typeof(array).sharding.mesh for array in arrays), jax.sharding.get_abstract_mesh()]


def auto_partition(function: Callable[..., Result], out_specs: object) -> Callable[..., Result]:
    """Lets the compiler partition `function` over its arguments' explicit axes. Call it under `jit`."""

    def partitioned(*args: object) -> Result:
        args = _to_jax_arrays(args)
        mesh = next((mesh for mesh in meshes_of(args) if mesh.explicit_axes), None)
        return _with_automatic_axes(mesh, function, out_specs)(*args)

    return partitioned


def partition_on(
    mesh: AnyMesh | None, function: Callable[..., Result], out_specs: object
) -> Callable[..., Result]:
    """As `auto_partition` on a known mesh, where the results are split over its automatic axes too."""
    partitioned = _with_automatic_axes(mesh, function, out_specs)
    if mesh is None or not mesh.auto_axes:
        return partitioned
    layout = _restrict(mesh, out_specs, mesh.auto_axes)
    return lambda *args: lax.with_sharding_constraint(partitioned(*args), layout)


def on_each_shard(
    mesh: AnyMesh | None, function: Callable[..., Result], in_specs: object, out_specs: object
) -> Callable[..., Result]:
    """Runs `function` on each device's part of a cache, so that no collective can arise inside it."""
    if mesh is None:
        return lambda *args: function(*require_unsplit(args))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    if not mesh.explicit_axes:
        return mapped
    return lambda *args: mapped(*jax.reshard(args, _restrict(mesh, in_specs, mesh.explicit_axes)))


def require_unsplit(tree: Tree) -> Tree:
    """For a cache that has no sharding: the same arrays. Raises if an explicit mesh axis splits any."""
    for array in jax.tree.leaves(tree):
        if any(split_of(array)):
            raise ValueError(
                f"An array of type {jax.typeof(array)} is split over an explicit mesh axis, but the cache "
                "was created without sharding=. Pass a NamedSharding over [B, capacity, K, D] as sharding=, "
                "or make this call inside your own shard_map."
            )
    return _to_jax_arrays(tree)


def _to_jax_arrays(tree: Tree) -> Tree:
    """Under `jax.disable_jit`, NumPy's arrays arrive as they are."""
    return jax.tree.map(jnp.asarray, tree)


def _with_automatic_axes(
    mesh: AnyMesh | None, function: Callable[..., Result], out_specs: object
) -> Callable[..., Result]:
    if mesh is None or not mesh.explicit_axes:
        return function
    layout = _restrict(mesh, out_specs, mesh.explicit_axes)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=layout)


def _restrict(mesh: AnyMesh, specs: object, kept: tuple[str, ...]) -> object:
    """The specs as shardings over the `kept` mesh axes alone."""

    def restrict_entry(entry: MeshAxes) -> MeshAxes:
        return tuple(name for name in axis_names(entry) if name in kept) or None

    return jax.tree.map(lambda spec: NamedSharding(mesh, P(*map(restrict_entry, spec))), specs)


def _varying_axes(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def vary_together(tree: Tree) -> Tree:
    """Makes each array vary over every manual axis that any of them varies over, as an FFI call requires."""
    every = frozenset().union(*map(_varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(
        lambda array: lax.pcast(array, tuple(every - _varying_axes(array)), to="varying"), tree
    )


# The identity, whose result's type says that it varies over no axis.
_forget_varying = Primitive("jax_kv_forget_varying")
_forget_varying.def_abstract_eval(lambda aval: aval.update(manual_axis_type=jax.sharding.ManualAxisType()))
batching.defvectorized(_forget_varying)
mlir.register_lowering(_forget_varying, lambda _, array: [array])


def vary_like(reference: Callable[..., Result], kernels: Callable[..., Result], *operands: object) -> Result:
    """Calls `kernels(*operands)`, and makes its results vary like the results of `reference`.

    Pallas refuses to update a varying array in place, and types its results as if they did not vary.
    """
    if not any(map(_varying_axes, jax.tree.leaves(operands))):
        return kernels(*operands)
    results, structure = jax.tree.flatten(kernels(*jax.tree.map(_forget_varying.bind, operands)))
    types = jax.make_jaxpr(reference)(*operands).out_avals
    axes = [tuple(each.manual_axis_type.varying) for each in types]
    return jax.tree.unflatten(
        structure, [lax.pcast(*pair, to="varying") for pair in zip(results, axes, strict=True)]
    )


def cast_first_carry(body: Callable[[Tree], Tree], carry: Tree, inputs: object) -> Tree:
    """Casts a loop's first carry to the shardings and varying axes that `body` returns, as JAX requires.

    `inputs` are the other arrays that the body reads.
    """
    if not any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes_of(carry, inputs)):
        return carry
    leaves, structure = jax.tree.flatten(carry)
    for _ in leaves:  # Casting one leaf may change another leaf's type in the next pass.
        before = leaves
        wanted = jax.make_jaxpr(body)(jax.tree.unflatten(structure, before)).out_avals
        leaves = [_cast(*pair) for pair in zip(before, wanted, strict=True)]
        if all(old is new for old, new in zip(before, leaves, strict=True)):
            break
    return jax.tree.unflatten(structure, leaves)


def _cast(array: Array, wanted: ShapedArray) -> Array:
    if wanted.sharding.mesh.explicit_axes and jax.typeof(array).sharding != wanted.sharding:
        array = jax.reshard(array, wanted.sharding)
    missing = wanted.manual_axis_type.varying - _varying_axes(array)
    return lax.pcast(array, tuple(missing), to="varying") if missing else array
