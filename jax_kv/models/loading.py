"""`load_model`: from a checkpoint to a decoder on its devices."""

import dataclasses
import functools
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_kv import checks
from jax_kv.backends.base import Implementation
from jax_kv.models.checkpoint import Checkpoint, refuse_adapter
from jax_kv.models.config import read_config
from jax_kv.models.decoder import Decoder
from jax_kv.models.hub import Source, read_checkpoint
from jax_kv.models.modules import blank_modules, paths_of
from jax_kv.models.placement import Placement
from jax_kv.models.tensors import TensorFinder

_log = logging.getLogger(__name__)


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
) -> Decoder:
    """Loads a language model from safetensors in the Hugging Face format.

    Args:
        name_or_folder: A folder, or a name on the hub. Only the files needed are downloaded, and an earlier
            download is used when the hub cannot be reached.
        dtype: Of the weights, the computation and by default the caches: float32, bfloat16, float16, or
            "auto" for the checkpoint's own. Default: float32 on a CPU. Elsewhere a 16-bit checkpoint keeps
            its dtype, and a wider one becomes bfloat16.
        implementation: As in `attend`, for calls with a cache.
        mesh: Weights and heads are split over its "model" axis, and rows over its "data" axis.
        revision: A branch, tag or commit on the hub.

    Raises:
        UnsupportedError: The checkpoint needs something that the decoder does not do.
        ValueError: A file is damaged, or the weights do not match `config.json`.
        OSError: The checkpoint or one of its files cannot be found or downloaded.
    """
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None, got {type(mesh).__name__}")
    if dtype is not None and not (isinstance(dtype, str) and dtype == "auto"):
        dtype = checks.float_dtype("dtype", dtype)
    read = functools.partial(_read_model, dtype=dtype, implementation=implementation, mesh=mesh)
    return read_checkpoint(name_or_folder, revision, "config.json", read)


def _read_model(
    source: Source, dtype: DTypeLike | None, implementation: Implementation | None, mesh: Mesh | None
) -> Decoder:
    refuse_adapter(source)
    config, generation = read_config(source, implementation)
    placement = Placement(mesh)
    _warn_of_idle_devices(placement, config.attention.num_kv_heads)
    checkpoint = Checkpoint(source, config.family.names.not_text)
    finder = TensorFinder(config, checkpoint, placement)
    config = dataclasses.replace(config, tied_head=finder.head is None)
    chosen = _choose_dtype(dtype, checkpoint.dtype, mesh)
    blank = blank_modules(config, chosen)
    specs = list(map(finder.find, paths_of(blank), (leaf.shape for leaf in jax.tree.leaves(blank))))
    modules = jax.tree.unflatten(jax.tree.structure(blank), checkpoint.load(specs, chosen))
    return Decoder(config, modules, placement, generation)


def _choose_dtype(dtype: DTypeLike | None, stored: np.dtype, mesh: Mesh | None) -> np.dtype:
    if dtype is not None:
        return stored if isinstance(dtype, str) and dtype == "auto" else jnp.dtype(dtype)
    with jax.ensure_compile_time_eval():  # Under `eval_shape`, a new array would have no device.
        device, *_ = jax.device_put(0).devices() if mesh is None else mesh.devices.flat
    if device.platform == "cpu":
        return jnp.dtype(jnp.float32)
    return stored if stored.itemsize == 2 else jnp.dtype(jnp.bfloat16)


def _warn_of_idle_devices(placement: Placement, heads: int) -> None:
    mesh = placement.mesh
    if mesh is None or mesh.size == 1:
        return
    if {"model", "data"}.isdisjoint(mesh.axis_names):
        _log.warning("The mesh %s has no 'model' or 'data' axis, so nothing is split.", mesh.axis_names)
    elif mesh.shape.get("model", 1) > 1 and placement.cached_heads(heads) is None:
        _log.warning(
            "A 'model' axis of %d does not divide %d key/value heads, nor is it a multiple of them, so "
            "each of its devices holds all of the attention weights and the cache.",
            mesh.shape["model"],
            heads,
        )
