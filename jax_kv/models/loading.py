"""`load_model`: matches a checkpoint's tensors to the decoder's weights."""

import logging
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_kv import checks
from jax_kv.backends.protocol import Implementation
from jax_kv.models.checkpoint import Checkpoint, Wanted
from jax_kv.models.config import Config, read_config
from jax_kv.models.decoder import Decoder
from jax_kv.models.hub import Source
from jax_kv.models.placement import Placement
from jax_kv.models.weights import Block, Linear, Norm, Weights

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
        dtype: Of the weights, the computation and by default the caches: float32, bfloat16 or float16.
            Default: float32 on a CPU and bfloat16 elsewhere.
        implementation: As in `attend`, for calls with a cache.
        mesh: Weights and heads are split over its "model" axis, and rows over its "data" axis.
        revision: A branch, tag or commit on the hub.

    Raises:
        UnsupportedError: The checkpoint needs something that the decoder does not do.
        ValueError: It is damaged, or at odds with itself.
        OSError: It, or one of its files, is not to be had.
    """
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None, got {type(mesh).__name__}")
    dtype = _choose_dtype(dtype, mesh)
    source = Source(name_or_folder, revision=revision)
    config, stop_tokens = read_config(source, implementation)
    _warn_of_idle_devices(mesh, config.attention.num_kv_heads)
    checkpoint, placement = Checkpoint(source), Placement(mesh)
    wanted, structure = jax.tree.flatten(_plan(config, checkpoint, placement))
    weights = jax.tree.unflatten(structure, checkpoint.load(wanted, dtype))
    return Decoder(config, weights, placement, stop_tokens)


def _choose_dtype(dtype: DTypeLike | None, mesh: Mesh | None) -> np.dtype:
    if dtype is None:
        device, *_ = jax.device_put(0).devices() if mesh is None else mesh.devices.flat
        return jnp.dtype(jnp.float32 if device.platform == "cpu" else jnp.bfloat16)
    return checks.float_dtype("dtype", dtype)


def _warn_of_idle_devices(mesh: Mesh | None, heads: int) -> None:
    if mesh is None or mesh.size == 1:
        return
    if {"model", "data"}.isdisjoint(mesh.axis_names):
        _log.warning("The mesh %s has no 'model' or 'data' axis, so nothing is split.", mesh.axis_names)
    elif heads % mesh.shape.get("model", 1):
        _log.warning(
            "A 'model' axis of %d does not divide %d key/value heads, so each of its devices holds all of "
            "the attention weights and the cache.",
            mesh.shape["model"],
            heads,
        )


def _plan(config: Config, checkpoint: Checkpoint, placement: Placement) -> Weights:
    """The decoder's weights, with a `Wanted` in the place of each array.

    Under tensor parallelism the projections into the heads and the MLP are split by output, and those out
    of them by input, so that each half of a block needs one sum over devices.
    """
    names, attention = config.family.names, config.attention
    # A model saved without its head has no root in its names.
    root = names.root if any(name.startswith(names.root) for name in checkpoint) else ""
    Axis = tuple[int, str | None]  # A size, and the mesh axis that splits it.
    width: Axis = (attention.in_features, None)
    inner: Axis = (config.mlp_features, placement.features(config.mlp_features))
    vocab: Axis = (config.vocab_size, placement.features(config.vocab_size))
    head_dim: Axis = (attention.head_dim, None)
    heads: Axis = (attention.num_heads * attention.head_dim, placement.features(attention.num_kv_heads))
    kv_heads: Axis = (attention.num_kv_heads * attention.head_dim, heads[1])

    def tensor(name: str, *axes: Axis, **fusion: int) -> Any:
        shape, splits = zip(*axes, strict=True)
        return Wanted(name, shape, placement.sharding(*splits), **fusion)

    def block(prefix: str) -> Block:
        def linear(name: str, outputs: Axis, inputs: Axis, bias: bool, **fusion: int) -> Linear:
            return Linear(
                tensor(f"{prefix}{name}.weight", outputs, inputs, **fusion),
                tensor(f"{prefix}{name}.bias", outputs, **fusion) if bias else None,
            )

        def into_heads(name: str, outputs: Axis, part: int) -> Linear:
            fusion = {"part": part, "parts": 3, "run": attention.head_dim} if names.query == names.key else {}
            return linear(name, outputs, width, config.qkv_bias, **fusion)

        def optional_norm(name: str | None, features: Axis) -> Norm | None:
            return None if name is None else norm(prefix + name, features)

        return Block(
            attention_norm=norm(prefix + names.attention_norm, width),
            query=into_heads(names.query, heads, 0),
            key=into_heads(names.key, kv_heads, 1),
            value=into_heads(names.value, kv_heads, 2),
            query_norm=optional_norm(names.query_norm, head_dim),
            key_norm=optional_norm(names.key_norm, head_dim),
            out=linear(names.out, width, heads, config.out_bias),
            attention_post_norm=optional_norm(names.attention_post_norm, width),
            mlp_norm=norm(prefix + names.mlp_norm, width),
            gate=None if names.gate is None else linear(names.gate, inner, width, config.mlp_bias),
            up=linear(names.up, inner, width, config.mlp_bias),
            down=linear(names.down, width, inner, config.mlp_bias),
            mlp_post_norm=optional_norm(names.mlp_post_norm, width),
        )

    def norm(name: str, features: Axis) -> Norm:
        bias = tensor(f"{name}.bias", features) if config.family.norm == "layer" else None
        return Norm(tensor(f"{name}.weight", features), bias, config.family.norm, config.epsilon)

    embedding, head = _embedding_and_head(config, checkpoint, f"{root}{names.embedding}.weight")
    return Weights(
        embedding=tensor(embedding, vocab, width),
        blocks=tuple(block(f"{root}layers.{layer}.") for layer in range(len(config.windows))),
        final_norm=norm(root + names.final_norm, width),
        head=None if head is None else Linear(tensor(head, vocab, width)),
    )


def _embedding_and_head(config: Config, checkpoint: Checkpoint, embedding: str) -> tuple[str, str | None]:
    """The names of the two tensors, with None for a head that is the embedding.

    As in transformers, a tied pair may be stored under either name or both, and is not tied if they differ.
    """
    spellings = [f"{name}.weight" for name in config.family.names.heads]
    head = next((name for name in spellings if name in checkpoint), spellings[0])
    if not config.tied_head:
        return embedding, head
    if head in checkpoint:
        if embedding not in checkpoint:
            return head, None
        checkpoint.discard_if_copy(head, embedding)
    return embedding, head if head in checkpoint else None
