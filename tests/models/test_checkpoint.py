import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from jax_kv import UnsupportedError, load_model
from jax_kv.models import checkpoint
from tests.checkpoints import as_stored, random_tensors, write_checkpoint

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00003.safetensors"


def without(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def logits(model):
    return np.asarray(model([[5, 6, 7]], None)[0])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load_model(write_checkpoint(tmp_path_factory.mktemp("clean")))


@pytest.fixture
def sharded(tmp_path):
    return write_checkpoint(tmp_path / "sharded", shards=3)


@pytest.mark.parametrize("stored", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("dtype", [jnp.float32, "bfloat16", np.float16])
def test_every_dtype_converts_to_every_other(tmp_path, stored, dtype):
    model = load_model(write_checkpoint(tmp_path, dtype=stored), dtype=dtype)
    assert_same(as_stored(model), {name: t.astype(dtype) for name, t in random_tensors(dtype=stored).items()})
    assert model.init_cache(1, 4).read(0)[0].dtype == dtype


def test_the_default_dtype_on_a_cpu_is_float32(tmp_path):
    folder = write_checkpoint(tmp_path, dtype=np.float16, torch_dtype="float16")
    with jax.default_device(jax.devices("cpu")[0]):
        assert {leaf.dtype.name for leaf in jax.tree.leaves(load_model(folder))} == {"float32"}


@pytest.mark.parametrize(
    ("stored", "loaded"), [(np.float16, np.float16), (jnp.bfloat16, jnp.bfloat16), (np.float32, jnp.bfloat16)]
)
def test_an_accelerator_keeps_a_16_bit_dtype_and_narrows_a_wider_one(tmp_path, monkeypatch, stored, loaded):
    """`load_model` finds the default device by placing a scalar, which here claims to be on a GPU."""
    on_gpu = SimpleNamespace(devices=lambda: [SimpleNamespace(platform="gpu")])
    device_put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda value: device_put(value) if np.ndim(value) else on_gpu)
    assert load_model(write_checkpoint(tmp_path, dtype=stored)).dtype == loaded


@pytest.mark.parametrize(
    ("stored", "loaded"), [(np.float16, np.float16), (jnp.bfloat16, jnp.bfloat16), (np.float64, np.float32)]
)
def test_auto_is_the_dtype_of_most_stored_numbers(tmp_path, stored, loaded):
    tensors = {n: t.astype(np.float32 if t.ndim == 1 else stored) for n, t in random_tensors().items()}
    model = load_model(write_checkpoint(tmp_path, tensors=tensors, torch_dtype="float32"), dtype="auto")
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {jnp.dtype(loaded)}


def test_a_load_under_eval_shape_gives_the_shapes(clean, sharded):
    abstract = nnx.eval_shape(lambda: load_model(sharded))
    found, wanted = ([(x.shape, x.dtype) for x in jax.tree.leaves(model)] for model in (abstract, clean))
    assert found == wanted


@pytest.mark.parametrize("key", ["vocab_size", "hidden_size", "intermediate_size", "head_dim"])
def test_an_absurd_size_is_refused_before_anything_is_allocated(tmp_path, key):
    with pytest.raises(ValueError, match=r"has shape .* but config\.json implies"):
        load_model(write_checkpoint(tmp_path, tensors=random_tensors(), **{key: 2**40}))


def test_tensors_that_take_several_reads(clean, sharded, monkeypatch):
    monkeypatch.setattr(checkpoint, "_ELEMENTS_PER_READ", 7 * 32)
    assert_same(load_model(sharded), clean)


@pytest.mark.parametrize("stray", ["consolidated.safetensors", "pytorch_model.bin"])
def test_a_stray_file_beside_the_shards_is_ignored(clean, sharded, stray):
    save_file(random_tensors(seed=1), sharded / stray)
    assert_same(load_model(sharded), clean)


def test_one_file_outranks_the_shards_of_an_earlier_save(clean, tmp_path):
    write_checkpoint(tmp_path, shards=3, seed=1)
    assert_same(load_model(write_checkpoint(tmp_path)), clean)


@pytest.mark.parametrize(("shards", "file"), [(1, "model.safetensors"), (3, INDEX)])
def test_the_config_may_name_the_weights(clean, tmp_path, shards, file):
    (write_checkpoint(tmp_path, shards=shards) / file).rename(tmp_path / f"tuned-{file}")
    assert_same(load_model(write_checkpoint(tmp_path, seed=1, transformers_weights=f"tuned-{file}")), clean)


@pytest.mark.parametrize(
    ("named", "error", "message"),
    [
        ("absent.safetensors", FileNotFoundError, "has no absent"),
        ("../model.safetensors", UnsupportedError, "transformers_weights .* own folder"),
        ("adapter_model.bin", UnsupportedError, "transformers_weights .* safetensors"),
        (5, UnsupportedError, "transformers_weights is 5"),
    ],
)
def test_other_weights_never_stand_in_for_those_named(tmp_path, named, error, message):
    with pytest.raises(error, match=message):
        load_model(write_checkpoint(tmp_path, transformers_weights=named))


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_is_refused_with_the_cure(tmp_path, with_base):
    if with_base:
        write_checkpoint(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "target_modules": ["v_proj"]}')
    with pytest.raises(UnsupportedError, match=r"adapter_config\.json.*merge_and_unload"):
        load_model(tmp_path)


def test_home_spaces_and_accents_in_the_path(clean, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_checkpoint(tmp_path / "mes modèles [1]" / "模型", shards=2)
    assert_same(load_model("~/mes modèles [1]/模型/"), clean)


def test_stored_buffers_are_ignored(clean, tmp_path):
    buffers = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32),
        "model.layers.0.attention.bias": np.ones((1, 1, 4, 4), bool),
    }
    assert_same(load_model(write_checkpoint(tmp_path, tensors=random_tensors() | buffers)), clean)


@pytest.mark.parametrize("names", [[EMBEDDING], [EMBEDDING, HEAD], [HEAD]])
def test_a_tied_head_is_held_once_however_it_is_stored(tmp_path, names):
    rest = random_tensors(tie_word_embeddings=True)
    # One number in each row, so that the order of a product's sum cannot change its bits.
    table = rest.pop(EMBEDDING) * np.tile(np.eye(32, dtype=np.float32), (3, 1))
    untied = load_model(write_checkpoint(tmp_path / "a", tensors=rest | {EMBEDDING: table, HEAD: table}))
    tensors = rest | dict.fromkeys(names, table)
    tied = load_model(write_checkpoint(tmp_path / "b", tensors=tensors, tie_word_embeddings=True))
    assert len(jax.tree.leaves(tied)) == len(jax.tree.leaves(untied)) - 1
    np.testing.assert_array_equal(logits(tied), logits(untied))


def test_a_stored_head_that_differs_is_not_tied(clean, tmp_path):
    model = load_model(write_checkpoint(tmp_path, tensors=random_tensors(), tie_word_embeddings=True))
    assert_same(jax.tree.leaves(model), jax.tree.leaves(clean))


def test_a_tied_model_saved_without_its_head_class(tmp_path):
    tied = {"tie_word_embeddings": True}
    bare = {name.removeprefix("model."): tensor for name, tensor in random_tensors(**tied).items()}
    folder = write_checkpoint(tmp_path / "a", tensors=bare, architectures=["LlamaModel"], **tied)
    assert_same(load_model(folder), load_model(write_checkpoint(tmp_path / "b", **tied)))


def test_a_checkpoints_code_is_not_run(clean, tmp_path):
    write_checkpoint(tmp_path, auto_map={"AutoModelForCausalLM": "modeling.Model"})
    (tmp_path / "modeling.py").write_text("raise AssertionError('the checkpoint was imported')")
    assert_same(load_model(tmp_path), clean)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: without(t, HEAD), ValueError, f"lacks {HEAD}"),
        (lambda t: without(t, UP), ValueError, f"lacks {UP}"),
        (lambda t: t | {UP: t[UP].T.copy()}, ValueError, rf"{UP} .* shape \(32, 64\).* implies \(64, 32\)"),
        (lambda t: t | {UP: t[UP].astype(np.int8)}, UnsupportedError, f"{UP} .* is I8.*quantised"),
        (lambda t: t | {UP.replace("weight", "bias"): t[UP][0]}, UnsupportedError, "up_proj.bias"),
        (lambda t: random_tensors(num_hidden_layers=3), UnsupportedError, r"layers\.2.* and 6 more"),
    ],
)
def test_tensors_at_odds_with_the_config_are_named(tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        load_model(write_checkpoint(tmp_path, tensors=change(random_tensors())))


@pytest.mark.parametrize("file", [SHARD, INDEX, "config.json"])
def test_a_missing_file_is_named(sharded, file):
    (sharded / file).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {file}"):
        load_model(sharded)


@pytest.mark.parametrize("end", [0, 5, 100, -1])
def test_a_shard_cut_short_is_named(sharded, end):
    (sharded / SHARD).write_bytes((sharded / SHARD).read_bytes()[:end])
    with pytest.raises(ValueError, match=f"{SHARD} is cut short.*download it again"):
        load_model(sharded)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_is_not_followed_out_of_its_folder(sharded, tmp_path, absolute):
    outside = (sharded / SHARD).rename(tmp_path / SHARD)
    index = (sharded / INDEX).read_text()
    (sharded / INDEX).write_text(index.replace(SHARD, outside.as_posix() if absolute else f"../{SHARD}"))
    with pytest.raises(ValueError, match="own folder"):
        load_model(sharded)


def test_an_index_without_a_map(sharded):
    (sharded / INDEX).write_text(json.dumps({"metadata": {}}))
    with pytest.raises(ValueError, match="no weight_map"):
        load_model(sharded)


def test_pickles_are_refused_with_the_cure(tmp_path):
    (write_checkpoint(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match=r"pytorch_model\.bin.*convert it to safetensors"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("path", "options", "error", "message"),
    [
        ("absent", {}, FileNotFoundError, "there is no folder"),
        ("config.json", {}, NotADirectoryError, "pass the folder"),
        (".", {"revision": "main"}, ValueError, "needs a hub name"),
        (".", {"dtype": jnp.int8}, TypeError, "dtype must be float32.* got int8"),
        (".", {"implementation": "cuda"}, ValueError, "implementation"),
        (".", {"mesh": 4}, TypeError, "mesh must be"),
    ],
)
def test_wrong_arguments(sharded, path, options, error, message):
    with pytest.raises(error, match=message):
        load_model(sharded / path, **options)


PEAK = """
import resource, sys, jax, jax_kv

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

jax.config.update("jax_platforms", "cpu")
jax_kv.load_model(sys.argv[1])
before = peak()
model = jax_kv.load_model(sys.argv[2], dtype="bfloat16")
print((peak() - before) / sum(leaf.nbytes for leaf in jax.tree.leaves(model)))
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "sizes",
    [{"vocab_size": 1 << 20, "tie_word_embeddings": True}, {"head_dim": 1 << 15, "hidden_size": 64}],
    ids=["one tensor", "transposed"],
)
def test_peak_memory_at_its_worst(sharded, tmp_path, monkeypatch, sizes):
    """The file is twice the loaded size, and nearly all of it is a few tensors."""
    for name in ("LD_PRELOAD", "PYTHONMALLOC"):  # The peak is that of a user's allocator, not of CI's.
        monkeypatch.delenv(name, raising=False)
    large = write_checkpoint(tmp_path / "large", **sizes)
    # A process inherits the peak of the one that starts it, so a shell stands between.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", PEAK, sharded, large]
    assert 0.8 < float(subprocess.run(command, capture_output=True, check=True, text=True).stdout) < 1.5
