"""Unpickles the models of release 0.1.0, whose one parameter was a tree of all the weights."""

import dataclasses
import types
from typing import Any

import jax
import numpy as np

from jax_kv.models.config import Config
from jax_kv.models.generation_config import GenerationConfig
from jax_kv.models.modules import Modules, blank_modules, paths_of
from jax_kv.models.placement import Placement

# Those pickles look for the tree's classes under these names, in a module of this name.
Weights = Block = Linear = Norm = types.SimpleNamespace


def upgraded(state: dict[str, Any]) -> tuple[Config, Modules, Placement, GenerationConfig, np.dtype]:
    """The arguments of `Decoder`, from the attributes of a model that release 0.1.0 pickled."""
    weights, fields = state["_weights"].get_value(), vars(state["_config"])
    attention, dtype = fields["attention"], weights.embedding.dtype
    changes = {
        "attention": dataclasses.replace(attention, rope=None),
        "ropes": (attention.rope,) * len(weights.blocks),
        "tied_head": weights.head is None,
    }
    config = Config(**fields | changes)
    blank = blank_modules(config, dtype)

    def found(path: tuple[str, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
        if path[0] == "embedding":
            return weights.embedding
        owner = weights.blocks[int(path[1])] if path[0] == "layers" else weights
        array = getattr(getattr(owner, path[-2]), path[-1])  # Every kernel was `[outputs, inputs]`.
        return array.T.reshape(like.shape) if "attention" in path else array

    modules = jax.tree.unflatten(
        jax.tree.structure(blank), map(found, paths_of(blank), jax.tree.leaves(blank))
    )
    return config, modules, state["_placement"], GenerationConfig(state["stop_tokens"], ()), dtype
