"""A `Spec` as JSON, for saved caches and exported programs. Its keys are arguments of `KVCache.create`."""

import json
import math
from typing import Any

import jax
import numpy as np
from jax import P
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jax_kv.cache.spec import Spec

Options = dict[str, Any]


def options_of(spec: Spec) -> Options:
    """The arguments of `KVCache.create` that give this spec, all but `batch_size`."""
    return {
        "capacity": spec.capacity,
        "num_kv_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        "dtype": spec.dtype.name,
        "num_layers": spec.num_layers,
        "ring": spec.ring,
        "quantize": spec.quantize,
        "page_size": spec.page_size,
        "num_pages": spec.num_pages,
        "sharding": spec.sharding,
        "value_dim": None if spec.value_dim == spec.head_dim else spec.value_dim,
        "values_in_keys": spec.values_in_keys,
    }


def spec_from(options: Options) -> Spec:
    """The reverse of `options_of`. The spec is unchecked."""
    value_dim = options["head_dim"] if options["value_dim"] is None else options["value_dim"]
    return Spec(**options | {"value_dim": value_dim})


def to_json(spec: Spec) -> str:
    return json.dumps(options_of(spec) | {"sharding": spec.sharding and _describe(spec.sharding)})


def from_json(text: str | bytes) -> Spec:
    """The reverse of `to_json`, unchecked. With too few devices, the sharding's mesh is abstract."""
    options = json.loads(text)
    sharding = options["sharding"] and _rebuild(**options["sharding"])
    return spec_from(options | {"dtype": np.dtype(options["dtype"]), "sharding": sharding})


def _describe(sharding: NamedSharding) -> Options:
    mesh = sharding.mesh
    return {
        "axis_names": mesh.axis_names,
        "axis_sizes": mesh.axis_sizes,
        "axis_types": [kind.name for kind in mesh.axis_types],
        "device_ids": [device.id for device in mesh.devices.flat] if isinstance(mesh, Mesh) else None,
        "spec": list(sharding.spec),
    }


def _rebuild(
    axis_names: list[str],
    axis_sizes: list[int],
    axis_types: list[str],
    device_ids: list[int] | None,
    spec: list[str | list[str] | None],
) -> NamedSharding:
    sizes = tuple(axis_sizes)
    names = tuple(axis_names)
    types = tuple(AxisType[kind] for kind in axis_types)
    devices = {device.id: device for device in jax.devices()}
    mesh: Mesh | AbstractMesh
    if device_ids is None or math.prod(sizes) > len(devices):
        mesh = AbstractMesh(sizes, names, types)
    elif devices.keys() >= set(device_ids):
        mesh = Mesh(np.array([devices[each] for each in device_ids]).reshape(sizes), names, types)
    else:
        mesh = jax.make_mesh(sizes, names, types)
    return NamedSharding(mesh, P(*(tuple(axes) if isinstance(axes, list) else axes for axes in spec)))
