"""`--function`, as a maintainer uses it on a function of their own."""

import inspect
import json
import os
import subprocess
import sys
from dataclasses import replace

import jax.numpy as jnp
import pytest

import jax_kv
from parity_tests import test_flash_function, test_varlen_function
from parity_tests.harness import flash, varlen
from parity_tests.harness.flash import FlashCase, check_flash
from parity_tests.harness.function import KVCACHE, VARLEN, Function, FunctionError, LoadError, load_function
from parity_tests.harness.judge import Judge
from parity_tests.harness.varlen import VarlenCase, check_varlen
from torch_ref.providers.maths import Maths

MINE = """
import warnings
import jax, jax.numpy as jnp

warnings.warn("an old interface", DeprecationWarning)

def one_sequence(q, k, v, causal):
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1).astype("float32") for x in (k, v))
    scores = jnp.einsum("thd,shd->hts", q.astype("float32"), k) / q.shape[-1] ** 0.5
    seen = jnp.tri(len(q), len(k), len(k) - len(q) if causal else len(k), bool)
    return jnp.einsum("hts,shd->thd", jax.nn.softmax(scores, where=seen), v).astype(q.dtype)

def right(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False):
    warnings.warn("an old interface", DeprecationWarning)
    if q.dtype == "float32":
        raise NotImplementedError("16 bits | no more")
    queries, keys = cu_seqlens_q[1:-1].tolist(), cu_seqlens_k[1:-1].tolist()
    rows = zip(jnp.split(q, queries), jnp.split(k, keys), jnp.split(v, keys))
    return jnp.concatenate([jax.jit(one_sequence, static_argnums=3)(*row, causal) for row in rows])

def wrong(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False):
    v = jax.lax.stop_gradient(v)
    return right(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)

def broken(q, k_cache, v_cache):
    raise ValueError("no \\x1b[2J")
"""


def run_suite(pytestconfig, folder, *options):
    (folder / "mine.py").write_text(MINE)
    suite = pytestconfig.rootpath / "parity_tests"
    # With -P, Python does not look in the working directory by itself, as under the `pytest` command.
    command = [sys.executable, "-P", "-m", "pytest", suite, "-p", "no:cacheprovider", *options]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.exhaustive
def test_a_run_checks_only_the_named_functions_and_names_those_that_fail(pytestconfig, tmp_path):
    functions = [f"--function=mine:{name}" for name in ("right", "wrong", "broken")]
    # The varlen grid's smallest case, and each grid's float32 ones.
    result = run_suite(pytestconfig, tmp_path, *functions, "-k", "float32 or 147")
    assert result.returncode == 1, result.stdout + result.stderr
    assert "mine:wrong: the error in 'dv' is" in result.stdout
    assert r"mine:broken raised ValueError: no \x1b[2J" in result.stdout
    assert "\x1b" not in result.stdout
    assert (
        "- Not checked, since mine:right has no such parameter: softmax_scale, window_size" in result.stdout
    )
    assert r"- Not checked, since mine:right declined 2 of its cases: 16 bits \| no more" in result.stdout
    assert "jax_kv / bound" not in result.stdout

    report = json.loads((tmp_path / "reports/parity.json").read_text())
    assert {(row["level"], row["backend"]): row["beyond_bound"] for row in report["summary"]} == {
        (f"{VARLEN}, forward", "mine:right"): 0,
        (f"{VARLEN}, forward", "mine:wrong"): 0,
        (VARLEN, "mine:right"): 0,
        (VARLEN, "mine:wrong"): 1,
        (KVCACHE, "mine:broken"): 2,
    }
    assert report["outcomes"] == {"passed": 3, "failed": 3, "skipped": 4}
    assert report["functions"]["mine:right"]["declined"] == {"16 bits | no more": 2}


@pytest.mark.exhaustive
def test_a_function_that_declines_every_case_does_not_pass(pytestconfig, tmp_path):
    result = run_suite(pytestconfig, tmp_path, "--function=mine:right", "-k", "float32")
    assert result.returncode == 1, result.stdout + result.stderr
    assert "FAILED: mine:right declined every case" in result.stdout


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("own", "", "expected module:name"),
        ("own.py:f", "", "expected module:name"),
        ("src/own:f", "", "expected module:name"),
        ("onw.attention:f", "", "there is no module onw in the working directory"),
        ("own:decdoe", "decode = 1", r"own has no decdoe\. Did you mean decode\?"),
        ("own:f", "import not_installed", "(?s)importing own failed.*No module named 'not_installed'"),
        ("own:f", "f = 1", "expected a Python function; got int"),
        ("own:f", "def f(query, key, value): ...", r"its parameters are \(query, key, value\), with neither"),
        ("own:f", "def f(k_cache, v_cache, q): ...", "it starts with k_cache, v_cache, q"),
        ("own:f", "def f(q, k_cache, v_cache, tile): ...", "missing a required argument: 'tile'"),
        ("own:f", "def f(q, k, v, cu_seqlens_q, cu_seqlens_k): ...", "argument 'max_seqlen_q'"),
    ],
)
def test_a_name_that_gives_no_such_function_is_explained(tmp_path, monkeypatch, name, source, message):
    (tmp_path / "own.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LoadError, match=message):
        load_function(name)
    sys.modules.pop("own", None)


def on_xla(*args, **options):
    return jax_kv.flash_attn_with_kvcache(*args, **options, implementation="xla")


def version_2s_lse(*args, **options):
    *rest, lse = on_xla(*args, **options)
    assert (lse == -jnp.inf).any()
    return *rest, jnp.where(lse == -jnp.inf, jnp.inf, lse)


def reads_only(q, k_cache, v_cache, cache_seqlens, *, causal, return_softmax_lse):
    options = {"cache_seqlens": cache_seqlens, "causal": causal, "return_softmax_lse": return_softmax_lse}
    out, _, _, lse = on_xla(q, k_cache, v_cache, **options)
    return out, lse


@pytest.mark.parametrize(
    ("function", "case"),
    [(on_xla, FlashCase()), (version_2s_lse, FlashCase(append="none")), (reads_only, FlashCase())],
)
def test_a_right_function_passes(function, case):
    judge, function = Judge(Maths()), Function("own:my_kvcache", function)
    check_flash(judge, case.without(function.missing), function)
    assert [each.backend for each in judge.cases] == ["own:my_kvcache"]


@pytest.mark.parametrize(
    ("give", "shown"),
    [
        (lambda q, k, v: None, "NoneType"),
        (lambda q, k, v: q, r"bfloat16\[3, 3, 6, 64\]"),
        (lambda q, k, v: (q.astype("float32"), k, v), r"\(float32\[3, 3, 6, 64\], .*"),
        (lambda q, k, v: (q.swapaxes(1, 2), k, v), r"\(bfloat16\[3, 6, 3, 64\], .*"),
        (lambda q, k, v: (q.__array__(), k, v), r"\(ndarray, .*"),
    ],
)
def test_a_wrong_return_value_is_explained(give, shown):
    function = Function("own:f", lambda q, k_cache, v_cache, **_: give(q, k_cache, v_cache))
    with pytest.raises(FunctionError, match=rf"own:f returned {shown}, but must return .*out: .*v_cache: "):
        check_flash(Judge(Maths()), FlashCase(lse=False), function)


def test_a_pair_from_the_varlen_function_is_explained():
    function = Function("own:varlen", lambda q, *_, **__: (q, q))
    with pytest.raises(FunctionError, match=r"own:varlen returned \(bfloat16.*but must return"):
        check_varlen(Judge(Maths()), VarlenCase(size=(9, 20)), function)


@pytest.mark.parametrize(
    ("bare", "cases", "make_arguments"),
    [
        (lambda q, k_cache, v_cache: None, test_flash_function.XLA, flash.make_arguments),
        (
            lambda q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k: None,
            test_varlen_function.XLA,
            lambda case: varlen.make_arguments(case)[0],
        ),
    ],
    ids=[KVCACHE, VARLEN],
)
def test_no_case_needs_an_option_that_the_function_lacks(bare, cases, make_arguments):
    function = Function("own:f", bare)
    defaults = inspect.signature(getattr(jax_kv, function.level)).parameters
    for option in function.missing:
        for case in cases:
            arguments = make_arguments(replace(case, size=(1, 8), head_dim=32).without([option]))
            assert arguments.get(option, defaults[option].default) == defaults[option].default, option
