"""The public names, which have to last."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

import jax_kv
from jax_kv.flax_base import LayerBase


def test_type_checkers_see_the_names_that_are_served():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(jax_kv))) if isinstance(node, ast.ImportFrom)
    ]
    declared = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(declared) == sorted(jax_kv.__all__) == dir(jax_kv)
    for name, module in declared.items():
        assert getattr(jax_kv, name) is getattr(__import__(module, fromlist=[name]), name)


def public_functions():
    named = [getattr(jax_kv, name) for name in jax_kv.__all__]
    layers = jax_kv.nnx.CachedAttention, jax_kv.linen.CachedAttention, LayerBase
    yield from filter(inspect.isfunction, named)
    yield from (getattr(jax_kv.bert_padding, name) for name in jax_kv.bert_padding.__all__)
    for kind in (*filter(inspect.isclass, named), *layers):
        source = ast.parse(inspect.getsource(kind)).body[0]
        for name in (node.name for node in source.body if isinstance(node, ast.FunctionDef)):
            if name.endswith("__") or not name.startswith("_"):
                member = getattr(kind, name)
                yield getattr(member, "fget", member)


def test_public_signatures_have_real_types():
    signatures = {function.__qualname__: str(inspect.signature(function)) for function in public_functions()}
    assert {"attend", "rollout", "unpad_input", "KVCache.rewind", "Tokenizer.chat"} <= signatures.keys()
    # JAX's own DTypeLike has a type[Any] in it.
    assert not [
        name
        for name, text in signatures.items()
        if re.search(r"\bAny\b", text.replace("type[typing.Any]", "").replace("type[Any]", ""))
    ]


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Cache'"):
        _ = jax_kv.Cache


def test_import_starts_no_back_end_and_no_torch():
    # JAX refuses to change this setting once a back end has started.
    code = "from jax_kv import *; import sys, jax; jax.config.update('jax_num_cpu_devices', 3)"
    code += "; print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "False\n"
    )
