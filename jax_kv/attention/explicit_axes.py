"""Running a function of plain arrays that are split over a mesh's explicit axes.

On an explicit axis, an array's type says how it is split, and JAX refuses any gather, scatter or reshape
whose result could be split in more than one way. On an automatic axis the compiler decides.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.sharding import NamedSharding

Result = TypeVar("Result")


def split_of(array: Array) -> P:
    """The explicit mesh axes that split each axis of the array, with None for an axis that is whole."""
    return jax.typeof(array).sharding.spec


def as_automatic(function: Callable[..., Result], out_split: Any, *args: Any) -> Result:
    """`function(*args)`, partitioned by the compiler. Call it under `jit`.

    `out_split` says how to split the results: a `PartitionSpec` for each, or a prefix of that tree.
    """
    args = jax.tree.map(jnp.asarray, args)  # Under `jax.disable_jit`, NumPy's arrays arrive as they are.
    split_arrays = [array for array in jax.tree.leaves(args) if any(split_of(array))]
    if not split_arrays:
        return function(*args)
    mesh = jax.typeof(split_arrays[0]).sharding.mesh
    out = jax.tree.map(lambda split: NamedSharding(mesh, split), out_split)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)(*args)
