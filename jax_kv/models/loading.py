"""`load_model`: from a checkpoint to a decoder on its devices."""

import dataclasses
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_kv import checks
from jax_kv.backends.protocol import Implementation
from jax_kv.models.checkpoint import Checkpoint
from jax_kv.models.config import read_config
from jax_kv.models.decoder import Decoder
from jax_kv.models.hub import Source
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
            "auto" for the checkpoint's own. Default: float32 on a CPU and bfloat16 elsewhere.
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
    is_auto = isinstance(dtype, str) and dtype == "auto"
    chosen = None if is_auto else _choose_dtype(dtype, mesh)
    source = Source(name_or_folder, revision=revision)
    config, generation = read_config(source, implementation)
    placement = Placement(mesh)
    _warn_of_idle_devices(placement, config.attention.num_kv_heads)
    checkpoint = Checkpoint(source, config.family.names.not_text)
    finder = TensorFinder(config, checkpoint, placement)
    config = dataclasses.replace(config, tied_head=finder.head is None)
    chosen = checkpoint.dtype if chosen is None else chosen
    blank = blank_modules(config, chosen)
    specs = list(map(finder.find, paths_of(blank), (leaf.shape for leaf in jax.tree.leaves(blank))))
    modules = jax.tree.unflatten(jax.tree.structure(blank), checkpoint.load(specs, chosen))
    return Decoder(config, modules, placement, generation, checkpoint.dtype)


def _choose_dtype(dtype: DTypeLike | None, mesh: Mesh | None) -> np.dtype:
    if dtype is None:
        with jax.ensure_compile_time_eval():  # Under `eval_shape`, a new array would have no device.
            device, *_ = jax.device_put(0).devices() if mesh is None else mesh.devices.flat
        return jnp.dtype(jnp.float32 if device.platform == "cpu" else jnp.bfloat16)
    return checks.float_dtype("dtype", dtype)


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
