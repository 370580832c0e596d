"""A call of `attend` that is valid until a test changes one of its arguments."""

import numpy as np

import jax_kv
from jax_kv import KVCache
from tests.core.helpers import BF16

SHAPE = {"batch_size": 2, "capacity": 100, "num_kv_heads": 2, "head_dim": 32}


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def call(**changes):
    tokens = {"query": zeros(2, 3, 4, 32), "key": zeros(2, 3, 2, 32), "value": zeros(2, 3, 2, 32)}
    return jax_kv.attend(**{**tokens, "cache": KVCache.create(**SHAPE), **changes})
