"""A loaded model on a mesh. One layer is enough for most of these tests, and compiles faster."""

import contextlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jax_kv import load_model
from tests.checkpoints import write_checkpoint
from tests.marks import exhaustive
from tests.models.helpers import AUTO, EXPLICIT, make_mesh

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 8), dtype=np.int32)
MASK = np.array([[1, 1, 1, 1], [0, 1, 1, 0]], bool)

gradient = jax.jit(jax.grad(lambda model: model(TOKENS, None)[0].var()))


def two_calls(model, rows=2, **options):
    cache = model.init_cache(rows, 16, **options)
    first, cache = model(TOKENS[:rows, :4], cache, mask=MASK[:rows], last_only=True)
    second, cache = model(TOKENS[:rows, 4:], cache, mask=MASK[:rows], last_only=True)
    return np.concatenate([first, second], 1), cache


def share_on_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) / sum(x.nbytes for x in leaves)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, num_hidden_layers=1)


@pytest.fixture(scope="module")
def alone(folder):
    return load_model(folder, dtype="float32")


@pytest.fixture(scope="module")
def expected(alone):
    return two_calls(alone)[0]


@pytest.mark.parametrize(
    ("types", "inside"),
    [(AUTO, True), (EXPLICIT, False), exhaustive(AUTO, False), exhaustive(EXPLICIT, True)],
)
def test_sharded_equals_one_device(folder, expected, types, inside):
    mesh = make_mesh(types, data=2, model=2)
    with jax.set_mesh(mesh) if inside else contextlib.nullcontext():
        model = load_model(folder, mesh=mesh)
        logits, cache = two_calls(model)
    np.testing.assert_allclose(logits, expected, atol=2e-5)
    assert share_on_one_device(model) == pytest.approx(1 / 2, abs=0.01)
    assert share_on_one_device(cache) == pytest.approx(1 / 4, abs=0.01)


@pytest.mark.exhaustive
def test_the_uncached_pass_on_a_mixed_mesh(folder, alone):
    model = load_model(folder, mesh=make_mesh((EXPLICIT, AUTO), data=2, model=2))
    np.testing.assert_allclose(model(TOKENS, None)[0], alone(TOKENS, None)[0], atol=2e-5)


def test_input_pos_on_an_explicit_mesh(folder, expected):
    model = load_model(folder, mesh=make_mesh(EXPLICIT, data=2, model=2))
    positions = MASK.cumsum(axis=1) - 1
    logits, _ = model(TOKENS[:, :4], two_calls(model)[1], mask=MASK, input_pos=positions, last_only=True)
    np.testing.assert_allclose(logits, expected[:, :1], atol=2e-5)


@pytest.mark.parametrize(("data", "model"), [exhaustive(1, 1), (1, 2), exhaustive(2, 1), exhaustive(2, 2)])
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 2)])
def test_axes_of_size_one_on_an_explicit_mesh(folder, data, model, shape):
    """An explicit mesh refuses, while tracing, any reshape whose sharding it cannot work out."""
    decoder = load_model(folder, mesh=make_mesh(EXPLICIT, data=data, model=model))
    logits, _ = jax.eval_shape(lambda decoder: decoder(np.ones(shape, np.int32), None), decoder)
    assert logits.shape == (*shape, 96)


@pytest.mark.exhaustive
def test_rows_that_the_data_axis_does_not_divide_stay_whole(folder, expected):
    logits, _ = two_calls(load_model(folder, mesh=make_mesh(EXPLICIT, data=2)), rows=1)
    np.testing.assert_allclose(logits, expected[:1], atol=2e-5)


@pytest.mark.exhaustive
def test_a_pool_is_split_by_head_only(folder, expected):
    logits, cache = two_calls(load_model(folder, mesh=make_mesh(EXPLICIT, data=2, model=2)), page_size=16)
    np.testing.assert_allclose(logits, expected, atol=2e-5)
    assert share_on_one_device(cache) == pytest.approx(1 / 2, abs=0.01)


def test_heads_that_the_model_axis_does_not_divide_stay_whole_with_a_warning(folder, expected, caplog):
    model = load_model(folder, mesh=make_mesh(model=3))
    assert "axis of 3 does not divide 2 key/value heads" in caplog.text
    np.testing.assert_allclose(two_calls(model)[0], expected, atol=2e-5)
    assert share_on_one_device(model) < 1


def test_with_more_devices_than_heads_each_holds_one(folder, alone, caplog):
    assert_each_device_holds_one_head(load_model(folder, mesh=make_mesh(EXPLICIT, model=4)), alone)
    assert not caplog.text


@pytest.mark.exhaustive
def test_more_devices_than_heads_on_automatic_axes(folder, alone):
    mesh = make_mesh(AUTO, model=4)
    model = load_model(folder, mesh=mesh)
    assert_each_device_holds_one_head(model, alone)
    assert_same_gradients(model, alone, mesh)


@pytest.mark.exhaustive
def test_more_devices_than_heads_with_query_heads_that_they_do_not_divide(tmp_path, caplog):
    folder, mesh = (
        write_checkpoint(tmp_path, num_attention_heads=6, head_dim=8, num_hidden_layers=1),
        make_mesh(EXPLICIT, model=4),
    )
    model, alone = load_model(folder, mesh=mesh), load_model(folder)
    assert_each_device_holds_one_head(model, alone)
    assert_same_gradients(model, alone, mesh)
    assert not caplog.text


def assert_each_device_holds_one_head(model, alone):
    (logits, cache), (expected, whole) = two_calls(model), two_calls(alone)
    np.testing.assert_allclose(logits, expected, atol=2e-5)
    np.testing.assert_allclose(cache.read(0), whole.read(0), atol=2e-5)
    assert share_on_one_device(cache) * cache.nbytes == pytest.approx(whole.nbytes / 2, rel=0.01)


def assert_same_gradients(model, alone, mesh):
    with jax.set_mesh(mesh):
        ours = gradient(model)
    for found, wanted in zip(*map(jax.tree.leaves, (ours, gradient(alone))), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)


def test_a_whole_model_with_tokens_split_by_row(alone, expected):
    by_row = NamedSharding(make_mesh(EXPLICIT, data=2), PartitionSpec("data"))
    tokens, options = jax.device_put(TOKENS[:, :4], by_row), {"mask": MASK, "last_only": True}
    np.testing.assert_allclose(alone(tokens, None, **options)[0], expected[:, :1], atol=2e-5)
    with pytest.raises(ValueError, match=r"sharding=.*shard_map"):
        alone(tokens, alone.init_cache(2, 16), **options)


def test_a_sharded_model_refuses_a_cache_without_sharding(folder):
    model = load_model(folder, mesh=make_mesh(EXPLICIT, data=2, model=2))
    with pytest.raises(ValueError, match=r"sharding=.*shard_map"):
        two_calls(model, sharding=None)


@pytest.mark.exhaustive
def test_the_forms_of_a_call_on_an_explicit_mesh(folder, alone):
    def forms(model):
        cache, tree = model.init_cache(2, 16), np.tril(np.ones((2, 8, 8), bool))
        packed = {"cu_seqlens": np.array([0, 3, 7]), "input_pos": np.array([0, 1, 2, 0, 1, 2, 3, 0])}
        return [
            model(TOKENS[:1], cache, last_only=True, **packed)[0],
            model(model.embed(TOKENS), cache, chunk_mask=tree)[0],
            model.unembed(model.hidden(TOKENS, None, segment_ids=TOKENS % 2)[0]),
        ]

    sharded = load_model(folder, mesh=make_mesh(EXPLICIT, data=2, model=2))
    for found, wanted in zip(forms(sharded), forms(alone), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.exhaustive
def test_a_whole_model_with_a_cache_split_by_head(alone, expected):
    split = NamedSharding(make_mesh(EXPLICIT, model=2), PartitionSpec(None, None, "model"))
    np.testing.assert_allclose(two_calls(alone, sharding=split)[0], expected, atol=2e-5)


def test_a_mesh_with_other_axis_names_is_warned_of(folder, caplog):
    assert share_on_one_device(load_model(folder, mesh=make_mesh(tensor=2))) == 1
    assert "no 'model' or 'data' axis" in caplog.text


@pytest.mark.parametrize(("types", "devices"), [(AUTO, 4), exhaustive(EXPLICIT, 2)])
def test_a_step_gathers_nothing_but_the_logits(tmp_path, types, devices):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=True)
    model = load_model(folder, mesh=make_mesh(types, model=devices))
    step = jax.jit(lambda model, cache, tokens: model(tokens, cache), donate_argnums=1)
    program = step.lower(model, model.init_cache(2, 16), TOKENS[:, :1]).compile().as_text()
    gathered = re.findall(r"= \w+\[([\d,]*)\]\S* (?:all-gather|all-to-all|collective-permute)", program)
    assert [np.prod([int(size) for size in shape.split(",")]) for shape in gathered] == [2 * 96]
