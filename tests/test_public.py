"""The public names, which have to last."""

import ast
import inspect

import pytest

import jax_kv


def test_type_checkers_see_the_names_that_are_served():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(jax_kv))) if isinstance(node, ast.ImportFrom)
    ]
    declared = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(declared) == sorted(jax_kv.__all__) == dir(jax_kv)
    for name, module in declared.items():
        assert getattr(jax_kv, name) is getattr(__import__(module, fromlist=[name]), name)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Cache'"):
        _ = jax_kv.Cache
