"""`load_model`: which tensor each of a decoder's parameters is read from, and onto which devices."""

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
from jax_kv.backends import Implementation
from jax_kv.errors import UnsupportedError
from jax_kv.models.checkpoint import Checkpoint, Fusion, Weight
from jax_kv.models.config import Config, read_config
from jax_kv.models.decoder import Decoder
from jax_kv.models.hub import Source, read_checkpoint
from jax_kv.models.modules import blank_modules, paths_of
from jax_kv.models.placement import Placement

_log = logging.getLogger(__name__)

_ADAPTER = "adapter_config.json"
# The input axes of the attention's kernels. Every other matrix is `[outputs, inputs]`, as in the checkpoint.
_INPUT_AXES = {"query": (0,), "key": (0,), "value": (0,), "out": (0, 1)}


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
) -> Decoder:
    """Loads a language model from safetensors in the Hugging Face format.

    The weights are those that `transformers_weights` names in `config.json`, else `model.safetensors`, else
    the shards of `model.safetensors.index.json`. Nothing is unpickled, and a checkpoint's code is never run.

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
        FileNotFoundError: There is no such folder, model, revision or shard.
        PermissionError: The model is gated.
        ConnectionError: The hub keeps failing or cannot be reached, and no earlier download is complete.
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
    _refuse_adapter(source)
    config, generation = read_config(source, implementation)
    placement = Placement(mesh)
    _warn_of_idle_devices(placement, config.attention.num_kv_heads)
    checkpoint = Checkpoint(source, config.family.names.not_text)
    root = _find_root(config, checkpoint)
    tables = _find_tables(config, checkpoint, root)
    config = dataclasses.replace(config, tied_head="head" not in tables)
    dtype = _choose_dtype(dtype, checkpoint.dtype, mesh)

    def locate(path: tuple[str, ...], shape: tuple[int, ...]) -> Weight:
        module, kind = path[-2:]
        return Weight(
            name=tables.get(module) or root + _name_tensor(config, path),
            shape=shape,
            sharding=placement.sharding(*_choose_mesh_axes(config, placement, module, kind)),
            column_axes=() if kind in ("bias", "scale") else _INPUT_AXES.get(module, (1,)),
            fusion=_find_fusion(config, module),
        )

    blank = blank_modules(config, dtype)
    leaves, structure = jax.tree.flatten(blank)
    weights = [locate(path, leaf.shape) for path, leaf in zip(paths_of(blank), leaves, strict=True)]
    modules = jax.tree.unflatten(structure, checkpoint.load(weights, dtype))
    return Decoder(config, modules, placement, generation)


def _refuse_adapter(source: Source) -> None:
    """transformers applies an adapter that it finds in the folder, so the weights alone are another model."""
    if source.has(_ADAPTER):
        raise UnsupportedError(
            f"{source.name} holds a peft adapter ({_ADAPTER}), which jax_kv does not apply. Merge it with "
            "peft's merge_and_unload, and save_pretrained into a new folder. For the base model, load a "
            "folder without the adapter"
        )


def _find_root(config: Config, checkpoint: Checkpoint) -> str:
    """The prefix of every tensor's name but the head's."""
    roots = [root for root in config.family.names.roots if any(name.startswith(root) for name in checkpoint)]
    return max(roots, key=len, default="")


def _find_tables(config: Config, checkpoint: Checkpoint, root: str) -> dict[str, str]:
    """The tensors of the "embedding" and, unless it is tied to that, of the "head".

    As in transformers, a tied pair may be stored under either name or both. Tensors that differ are untied.
    """
    embedding = f"{root}{config.family.names.embedding}.weight"
    spellings = [f"{name}.weight" for name in config.family.names.heads]
    head = next((name for name in spellings if name in checkpoint), spellings[0])
    if config.tied_head and head in checkpoint:
        if embedding not in checkpoint:
            return {"embedding": head}
        checkpoint.discard_if_copy(head, embedding)
    if config.tied_head and head not in checkpoint:
        return {"embedding": embedding}
    return {"embedding": embedding, "head": head}


def _name_tensor(config: Config, path: tuple[str, ...]) -> str:
    """From a path such as `("layers", "3", "mlp", "up", "kernel")` to `layers.3.mlp.up_proj.weight`."""
    module, kind = path[-2:]
    layer = f"layers.{path[1]}." if path[0] == "layers" else ""
    suffix = "bias" if kind == "bias" else "weight"
    return f"{layer}{getattr(config.family.names, module)}.{suffix}"


def _find_fusion(config: Config, module: str) -> Fusion:
    """Where a module's rows lie in a tensor that it may share with others."""
    attention = config.attention
    names = config.family.names
    query_rows = attention.head_dim * (1 if names.fused_by_head else attention.num_heads)
    kv_rows = attention.head_dim * (1 if names.fused_by_head else attention.num_kv_heads)
    mlp_rows = config.mlp_features
    rows = {"query": query_rows, "key": kv_rows, "value": kv_rows, "gate": mlp_rows, "up": mlp_rows}
    if module not in rows:
        return Fusion()
    sharing = [part for part in rows if getattr(names, part) == getattr(names, module)]
    sizes = [rows[part] for part in sharing]
    return Fusion(first=sum(sizes[: sharing.index(module)]), rows=rows[module], period=sum(sizes))


def _choose_mesh_axes(config: Config, placement: Placement, module: str, kind: str) -> tuple[str | None, ...]:
    """The mesh axes of a parameter's leading axes.

    This is Megatron's tensor parallelism: `query`, `key`, `value`, `gate` and `up` are split by output,
    and `out` and `down` by input, so that attention and the MLP each need one all-reduce.
    """
    attention = config.attention
    heads = placement.cached_heads(attention.num_kv_heads) and placement.features(attention.num_heads)
    kv_heads = placement.features(attention.num_kv_heads)
    inner = placement.features(config.mlp_features)
    vocab = placement.features(config.vocab_size)
    kernels = {
        "query": (None, heads),
        "key": (None, kv_heads),
        "value": (None, kv_heads),
        "out": (heads,),
        "gate": (inner,),
        "up": (inner,),
        "down": (None, inner),
        "embedding": (vocab,),
        "head": (vocab,),
    }
    if kind == "bias":
        return () if module in ("out", "down") else kernels.get(module, ())[-1:]
    return kernels.get(module, ())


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
