"""A pickle names each class by its module, so the names that a release wrote must go on loading."""

import dataclasses
import io
import pickle

import pytest
from flax import nnx

import jax_kv

# What pickles of release 0.1.0's caches, layers and RoPE refer to, with the fields that they restore.
RELEASED = {
    "cache.kv_cache.KVCache": "_state _spec",
    "cache.state.State": "storage metadata",
    "cache.state.Ledger": "lengths overflowed oldest pool",
    "cache.pages.Pool": "table references free free_count",
    "formats.Encoded": "data scales",
    "layer.Attention": "in_features num_heads num_kv_heads head_dim rope scale window softcap implementation",
    "rope.RoPE": "theta rotary_dim interleaved scaling",
    "rope.LinearScaling": "factor",
    "rope.Llama3Scaling": "factor original_length low_freq_factor high_freq_factor",
    "rope.YaRNScaling": "factor original_length beta_fast beta_slow attention_factor truncate",
}


def find(path):
    return pickle.Unpickler(io.BytesIO()).find_class(*f"jax_kv.{path}".rsplit(".", 1))


def test_the_product_that_an_nnx_layer_holds_is_found():
    assert find("layer.dot_general") is jax_kv.nnx.CachedAttention(8, 2, rngs=nnx.Rngs(0)).out.dot_general


@pytest.mark.parametrize(("path", "fields"), RELEASED.items())
def test_a_released_class_is_found_with_its_fields(path, fields):
    found = find(path)
    names = found._fields if issubclass(found, tuple) else [field.name for field in dataclasses.fields(found)]
    assert list(names[: len(fields.split())]) == fields.split()
