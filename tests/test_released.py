"""The interface that the released manual described. All of it has to keep working.

If a test here fails, mend the code, or give the upgrade step in `CHANGELOG.md`. What needs torch is in
`parity_tests/test_released.py`.
"""

import argparse
import inspect
import json
import os
import runpy
import subprocess
import sys
import tomllib
import types
from operator import attrgetter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv.cli import app
from jax_kv.cli.options import parse
from tests.checkpoints import CONFIG, write_checkpoint
from tests.product.models import Table
from tests.product.tokenizer_files import VOCAB, write_tokenizer

ROOT = Path(__file__).parents[1]

GENERATE = (
    "model, prompts, *, max_new_tokens, temperature=0.0, top_k=None, top_p=None, key=None, stop_tokens=None, "
    "cache=None"
)
LAYER = (
    "in_features, num_heads, *, num_kv_heads=None, head_dim=None, rope=None, scale=None, window=None, "
    "softcap=None, qk_norm=False, use_bias=True, dtype=None, param_dtype=jnp.float32, implementation=None"
)
INIT_CACHE = "self, batch_size, capacity, **create_options"
SIGNATURES = {
    "jax_kv.attend": (
        "query, key, value, cache, *, mask=None, layer=None, scale=None, window=None, softcap=None, "
        "alibi_slopes=None, sinks=None, implementation=None"
    ),
    "jax_kv.flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False, *, implementation=None"
    ),
    "jax_kv.KVCache.create": (
        "*, batch_size, capacity, num_kv_heads, head_dim, dtype=jnp.bfloat16, num_layers=None, ring=False, "
        "quantize=None, page_size=None, num_pages=None, sharding=None"
    ),
    "jax_kv.KVCache.positions": "self, mask_or_count",
    "jax_kv.KVCache.read": "self, layer=None",
    "jax_kv.KVCache.reset": "self, rows=None",
    "jax_kv.KVCache.rewind": "self, n",
    "jax_kv.KVCache.resume": "self, rows=None",
    "jax_kv.KVCache.take": "self, indices",
    "jax_kv.KVCache.put": "self, indices, other",
    "jax_kv.nnx.CachedAttention.__init__": f"self, {LAYER}, rngs",
    "jax_kv.nnx.CachedAttention.init_cache": INIT_CACHE,
    "jax_kv.nnx.CachedAttention.__call__": "self, x, cache, *, mask=None, layer=None",
    "jax_kv.linen.CachedAttention.__init__": f"self, {LAYER}, name=None",
    "jax_kv.linen.CachedAttention.init_cache": INIT_CACHE,
    "jax_kv.linen.CachedAttention.__call__": "self, x, cache, *, mask=None, layer=None",
    "jax_kv.RoPE": "*, theta=10000.0, rotary_dim=None, interleaved=False, scaling=None",
    "jax_kv.RoPE.__call__": "self, x, positions",
    "jax_kv.LinearScaling": "factor",
    "jax_kv.Llama3Scaling": "factor, original_length, low_freq_factor=1.0, high_freq_factor=4.0",
    "jax_kv.YaRNScaling": (
        "factor, original_length, beta_fast=32.0, beta_slow=1.0, attention_factor=None, truncate=True"
    ),
    "jax_kv.load_model": "name_or_folder, *, dtype=None, implementation=None, mesh=None, revision=None",
    "model.init_cache": "batch_size, capacity, **create_options",
    "model.__call__": "tokens, cache, *, mask=None, input_pos=None, last_only=False",
    "jax_kv.load_tokenizer": "name_or_folder, *, revision=None",
    "tokenizer.encode": "text, *, add_special_tokens=True",
    "tokenizer.decode": "ids, *, skip_special_tokens=True",
    "tokenizer.chat": "messages, *, variables=None",
    "jax_kv.generate": GENERATE,
    "jax_kv.stream": GENERATE,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"vocab_size": VOCAB, "num_hidden_layers": 1}
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("released"), **shape))


@pytest.fixture(scope="module")
def names(folder):
    model, tokenizer = jax_kv.load_model(folder), jax_kv.load_tokenizer(folder)
    return types.SimpleNamespace(jax_kv=jax_kv, model=model, tokenizer=tokenizer)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(names, name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None", {"jnp": jnp})).parameters
    today = inspect.signature(attrgetter(name)(names)).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in today if each.name in released]
    assert kept == list(released.values())
    for added in (each for each in today if each.name not in released):
        assert added.kind == added.KEYWORD_ONLY, f"{added.name} must be keyword-only"
        assert added.default is not added.empty, f"{added.name} must be optional"


def test_exceptions():
    assert issubclass(jax_kv.CacheOverflowError, ValueError)
    assert issubclass(jax_kv.UnsupportedError, ValueError)


def test_the_layers_are_modules_to_import_from():
    from jax_kv.linen import CachedAttention as InLinen
    from jax_kv.nnx import CachedAttention as InNnx

    assert (InLinen, InNnx) == (jax_kv.linen.CachedAttention, jax_kv.nnx.CachedAttention)
    x = np.zeros((1, 2, 8), np.float32)
    variables = jax.eval_shape(InLinen(8, 2).init, jax.random.key(0), x, None)
    assert variables["params"].keys() == {"query", "key", "value", "out"}


def test_a_models_attributes(names):
    assert (names.model.vocab_size, names.model.stop_tokens, names.model.max_length) == (VOCAB, (2,), 256)


@pytest.mark.parametrize(
    "change",
    [
        *({"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2")),
        *({"model_type": name} for name in ("starcoder2", "gpt_neox")),
        *(
            {"rope_scaling": {"rope_type": name, "factor": 2.0, **more}}
            for name, more in {
                "linear": {},
                "llama3": {
                    "original_max_position_embeddings": 64,
                    "low_freq_factor": 1,
                    "high_freq_factor": 4,
                },
                "yarn": {"original_max_position_embeddings": 64},
            }.items()
        ),
    ],
    ids=str,
)
def test_a_family_or_scaling_gets_as_far_as_its_weights(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(FileNotFoundError, match="safetensors"):
        jax_kv.load_model(tmp_path)


def new_cache(**options):
    shape = {"batch_size": 1, "capacity": 32, "num_kv_heads": 1, "head_dim": 8, "dtype": jnp.float32}
    return jax_kv.KVCache.create(**shape | options)


def test_a_caches_attributes():
    cache = new_cache(page_size=16, num_pages=3)
    assert (cache.lengths.tolist(), cache.lengths.dtype, cache.overflowed.tolist()) == ([0], "int32", [False])
    assert (cache.capacity, cache.free_pages, new_cache().free_pages) == (32, 3, None)
    assert cache.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(cache))


@pytest.mark.parametrize(
    ("options", "implementation"),
    [
        ({"quantize": "int8"}, None),
        ({"quantize": "fp8"}, None),
        ({"dtype": jnp.float16, "ring": True}, "xla"),
        pytest.param({"dtype": jnp.bfloat16}, "pallas_interpret", marks=pytest.mark.kernel),
    ],
    ids=str,
)
def test_choices(options, implementation):
    x = np.zeros((1, 1, 1, 8), options.get("dtype", jnp.float32))
    out = jax.eval_shape(lambda: jax_kv.attend(x, x, x, new_cache(**options), implementation=implementation))
    assert (out[0].shape, out[0].dtype, type(out[1])) == (x.shape, x.dtype, jax_kv.KVCache)


def test_the_gpu_kernel_is_known_by_name():
    x = np.zeros((1, 1, 1, 8), np.float32)
    with pytest.raises(jax_kv.UnsupportedError, match="pallas"):
        jax_kv.attend(x, x, x, new_cache(), implementation="pallas")


@pytest.mark.parametrize("options", [{}, {"page_size": 16}], ids=["plain", "paged"])
def test_stacked_layers_run_alone_or_out_of_order(options):
    step, cache = jax.jit(jax_kv.attend), new_cache(num_layers=3, **options)
    means = []
    for layer, value in [(2, 1), (0, 2), (0, 4), (2, 7), (1, 5), (0, 9)]:
        x = np.full((1, 1, 1, 8), value, np.float32)
        out, cache = step(0 * x, x, x, cache, layer=layer)  # A zero query averages the layer's values.
        means.append(np.asarray(out).flat[0])
    assert means == pytest.approx([1, 2, 3, 4, 5, 5])
    assert cache.lengths.tolist() == [2]  # The last layer's.


def test_the_fields_of_steps_and_results():
    steps = jax_kv.stream(Table.counting(), [[1, 2], [7]], max_new_tokens=2, stop_tokens=[3])
    step = next(steps)
    assert (step.tokens, step.logprobs) == ([3, 8], pytest.approx([-np.log1p(60 * np.exp(-5))] * 2, abs=1e-6))
    assert steps.result().finish_reasons == ["stop", "interrupted"]
    assert [step.tokens for step in steps] == [[None, 9]]
    result = steps.result()
    assert (result.tokens, result.finish_reasons) == ([[3], [8, 9]], ["stop", "length"])
    assert (list(map(len, result.logprobs)), result.cache["kv"].lengths.tolist()) == ([1, 2], [3, 3])


def test_the_tokens_that_a_key_samples():
    def tokens(key, **options):
        return jax_kv.generate(Table.counting(), [[1, 2], [7]], max_new_tokens=8, key=key, **options).tokens

    assert tokens(jax.random.key(0), temperature=2.0) == [
        [48, 49, 50, 6, 59, 7, 1, 2],
        [27, 9, 10, 18, 19, 48, 37, 58],
    ]
    assert tokens(jax.random.PRNGKey(1), temperature=3.0, top_k=7) == [
        [6, 7, 3, 0, 2, 3, 6, 1],
        [2, 0, 3, 4, 1, 2, 3, 4],
    ]
    assert tokens(jax.random.key(2, impl="rbg"), temperature=2.5, top_k=30, top_p=0.6) == [
        [7, 8, 14, 15, 13, 14, 15, 16],
        [6, 14, 3, 10, 6, 7, 8, 12],
    ]


# A flag's spellings, the long one last; its default; values that it takes. None leaves the choice to the run.
SHARED_FLAGS = [
    ("-m --model", "HuggingFaceTB/SmolLM2-135M-Instruct", ["owner/name"]),
    ("--revision", None, ["v1"]),
    ("--dtype", None, ["float32", "bfloat16", "float16"]),
    ("--implementation", None, ["xla", "pallas", "pallas_interpret"]),
    ("-t --temperature", None, [0, 0.8]),
    ("--top-k", None, [1, 10**12]),
    ("--top-p", None, [0.9, 1]),
    ("--seed", None, [0, 2**32 - 1]),
    ("--capacity", None, [1, 4096]),
    ("--ring", False, [True]),
    ("--quantize", None, ["int8", "fp8"]),
    ("--page-size", None, [16]),
    ("--num-pages", None, [4]),
    ("--debug", False, [True]),
]
FLAGS = [
    *((command, *flag) for command in ("generate", "chat") for flag in SHARED_FLAGS),
    ("generate", "-n --max-new-tokens", 128, [1, 32]),
    ("generate", "--lines", False, [True]),
    ("generate", "--json", False, [True]),
    ("chat", "-n --max-new-tokens", 512, [1, 10**12]),
    ("chat", "--system", None, ["Be brief."]),
    ("doctor", "--implementation", None, ["pallas", "pallas_interpret"]),
    ("doctor", "--debug", False, [True]),
]
NEEDS = {"--top-k": "-t 1", "--top-p": "-t 1", "--ring": "--capacity 8", "--num-pages": "--page-size 16"}


@pytest.mark.parametrize(("command", "flags", "default", "values"), FLAGS, ids=str)
def test_flags(command, flags, default, values):
    option = attrgetter(flags.partition("--")[2].replace("-", "_"))
    assert option(parse([command])) == default
    for flag in flags.split():
        for value in values:
            given = [flag] if value is True else [flag, str(value)]
            assert option(parse([command, *given, *NEEDS.get(flag, "").split()])) == value


def test_prompts_and_files_may_be_repeated():
    options = parse(["generate", "one", "-f", "a.txt", "two", "--file", "-"])
    assert (options.prompts, options.file) == (["one", "two"], ["a.txt", "-"])


def test_the_json_report(folder, capsys):
    assert app.run(["generate", "a", "--model", str(folder), "-n", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report.keys() >= {"model", "implementation", "seed", "tokens_per_second", "results"}
    assert (report["seed"], report["tokens_per_second"]) == (None, None)
    (result,) = report["results"]
    assert result.keys() >= {"prompt", "prompt_tokens", "text", "tokens", "logprobs", "finish_reason"}


def test_the_command_runs_as_a_module():
    ran = subprocess.run([sys.executable, "-m", "jax_kv.cli"], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 2
    assert ran.stderr.startswith("usage: jax-kv")


def test_the_packages_command_extras_and_markers(pytestconfig):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (project["name"], project["scripts"]["jax-kv"]) == ("jax-kv", "jax_kv.cli:main")
    assert project["optional-dependencies"].keys() >= {"cuda12", "cuda13"}
    markers = {line.partition(":")[0] for line in pytestconfig.getini("markers")}
    assert markers >= {"kernel", "download", "exhaustive"}


# Each program that a target starts is replaced by this one, which prints its arguments.
STAND_IN = '#!/bin/sh\n[ "$1" = -c ] || printf "%s\\n" "$@"\n'
PROGRAMS = [
    *(f"scripts/{name}" for name in ("run-tests", "find-python", "make-env")),
    *(f".venv/bin/{name}" for name in ("jax-kv", "python", "pip")),
    ".venv-dev/bin/python",
    "my-python",
]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "PROMPT=it's two", "ARGS=--json", "EXTRA=cuda13"], {"it's two", "--json", ".[cuda13]"}),
        (["test", "MARKS=not slow", "ARGS=some/tests"], {"not slow", "some/tests"}),
        (["bench", "PYTHON=./my-python", "ARGS=--short"], {"benchmarks", "--short"}),
        (["gpu-check", "PYTHON=./my-python", "ARGS=--workers=2"], {"parity_tests.gpu_check", "--workers=2"}),
    ],
    ids=["run", "test", "bench", "gpu-check"],
)
def test_makes_variables_reach_the_programs(tmp_path, arguments, expected):
    for name in PROGRAMS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    command = ["make", "--silent", "--file", ROOT / "Makefile", "BUILD_INPUTS=", *arguments]
    printed = subprocess.check_output(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, text=True)
    assert set(printed.splitlines()) >= expected


@pytest.mark.parametrize("script", [".ci/run", "scripts/find-python", "scripts/check-install"])
def test_scripts(script):
    assert os.access(ROOT / script, os.X_OK)


@pytest.mark.parametrize(
    ("script", "line", "expected"),
    [
        ("benchmarks/__main__.py", "", {"short": False, "out": Path("reports")}),
        ("benchmarks/__main__.py", "--short", {"short": True}),
        ("benchmarks/__main__.py", "--only sweep", {"only": ["sweep"]}),
        ("parity_tests/gpu_check.py", "", {"require_flash_attn": False, "out": ROOT / "reports/gpu-check"}),
        (
            "parity_tests/gpu_check.py",
            "--require-flash-attn --workers=3 --out=here",
            {"require_flash_attn": True, "workers": 3, "out": Path("here")},
        ),
    ],
)
def test_the_flags_of_make_bench_and_make_gpu_check(monkeypatch, script, line, expected):
    class ParsedError(Exception):
        """Ends the program before it does any work."""

    def parse_and_stop(parser, *_):
        raise ParsedError(vars(parse_args(parser, line.split())))

    parse_args = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(ParsedError) as parsed:
        runpy.run_path(str(ROOT / script))["main"]()
    assert {name: parsed.value.args[0][name] for name in expected} == expected


@pytest.mark.kernel
@pytest.mark.exhaustive
def test_the_compilers_figures_for_one_program():
    command = [sys.executable, "-m", "tests.kernel.programs", "h100", "decode"]
    assert json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])["decode"]
