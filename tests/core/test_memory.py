"""What the compiled programs do with memory: a donated cache is never copied, and nothing grows too fast."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import KVCache
from tests import hlo, internals
from tests.backends import WITH_AND_WITHOUT_THE_KERNEL
from tests.core.helpers import (
    BF16,
    ramp,
)
from tests.marks import exhaustive

LARGE = {"batch_size": 4, "capacity": 65_536, "num_kv_heads": 4, "head_dim": 64}
MLA = {"num_kv_heads": 1, "head_dim": 576, "value_dim": 512, "values_in_keys": True}
PAGED, RING = {"page_size": 64}, {"ring": True}


def assert_in_place(program, cache):
    memory, data = program.memory_analysis(), internals.storage_of(cache)
    assert memory.alias_size_in_bytes >= cache.nbytes
    assert memory.temp_size_in_bytes < 0.01 * max(cache.nbytes, 2**28)  # The large cache's bytes in bf16.
    assert not hlo.moves(program.as_text(), data.size // data.shape[1])


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def describe_cache(**kind):
    """A large cache that is never allocated."""
    return jax.eval_shape(lambda: KVCache.create(**LARGE | kind))


def compile_form(form, count, implementation=None, **kind):
    """One call with traced options on a donated cache, and that cache. A "bare" call has no options."""
    cache = describe_cache(**{"capacity": 2**18} | kind)
    shape = jax.ShapeDtypeStruct
    tokens = 1 if "packed" in form else cache.batch_size, count
    query = shape((*tokens, 4, cache.head_dim), cache.dtype)
    key = None if "reads" in form else shape((*tokens, cache.num_kv_heads, cache.head_dim), cache.dtype)
    value = shape((*tokens, cache.num_kv_heads, cache.value_dim), cache.dtype)
    if "reads" in form or "values_in_keys" in kind:
        value = None
    options = {}
    if "packed" in form:
        options["cu_seqlens"] = shape((cache.batch_size + 1,), jnp.int32)
    elif form != "bare":
        options["mask"] = shape(tokens, bool)
    if "chunk_mask" in form:
        options["chunk_mask"] = shape((*tokens, count), bool)
    if cache.num_layers:
        options["layer"] = shape((), jnp.int32)

    def call(cache, query, key, value, options):
        if form == "keep":
            return cache.keep(options["mask"])
        if "append" in form:
            return cache.append(key, value, **options)
        flags = {
            "causal": "non-causal" not in form,
            "batch_invariant": "invariant" in form,
            "return_lse": form != "bare",
        }
        out, cache, *lse = jax_kv.attend(
            query, key, value, cache, implementation=implementation, **flags, **options
        )
        return out, cache.keep(options["mask"]) if "keep" in form else cache, lse

    program = jax.jit(call, donate_argnums=0, keep_unused=True)
    return program.lower(cache, query, key, value, options).compile(), cache


def compile_function(function, count=1, **kind):
    """`function(token, cache)` on a donated cache, and that cache."""
    cache = describe_cache(**kind)
    token = jax.ShapeDtypeStruct((cache.batch_size, count, 4, 64), cache.dtype)
    return jax.jit(function, donate_argnums=1, keep_unused=True).lower(token, cache).compile(), cache


def step(token, cache, implementation="xla", **options):
    return jax_kv.attend(token, token, token, cache, implementation=implementation, **options)


@pytest.mark.parametrize(
    ("form", "count", "kind"),
    [
        ("bare", 1, {}),
        ("bare", 1, {**PAGED, "quantize": "int8"}),
        ("bare", 70, RING),
        exhaustive("bare", 1, RING),
        exhaustive("bare", 70, {}),
        exhaustive("bare", 70, {"page_size": 16}),
        exhaustive("chunk_mask keep", 9, {**PAGED, "num_layers": 2}),
        exhaustive("packed", 70, PAGED),
    ],
    ids=str,
)
@WITH_AND_WITHOUT_THE_KERNEL
def test_a_donated_step_works_in_place(name, form, count, kind):
    assert_in_place(*compile_form(form, count, name, **kind))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("form", "count", "kind", "name"),
    [
        ("bare", 1, {"dtype": jnp.float32}, None),
        ("bare", 1, {"dtype": jnp.float16, "capacity": 1024}, "xla"),
        ("bare", 1, {"quantize": "fp8"}, "xla"),
        ("bare", 70, {**RING, "quantize": "int8", "capacity": 2**20}, None),
        ("causal", 1, MLA, None),
        ("causal", 70, {**MLA, **RING}, "xla"),
        ("non-causal", 70, {"value_dim": 128}, "xla"),
        ("reads non-causal", 9, {}, None),
        ("reads", 1, {**RING, "quantize": "int8", "capacity": 2**20}, "xla"),
        ("reads packed", 70, PAGED, "xla"),
        ("chunk_mask keep", 9, {}, None),
        ("chunk_mask keep", 70, RING, "xla"),
        ("packed", 70, {}, "xla"),
        ("packed invariant", 70, RING, None),
        ("packed", 9, {**MLA, **PAGED, "quantize": "fp8"}, None),
    ],
    ids=str,
)
def test_no_other_form_or_kind_copies_the_cache(form, count, kind, name):
    assert_in_place(*compile_form(form, count, name, **kind))


@pytest.mark.parametrize(
    ("form", "count", "kind"),
    [
        exhaustive("append", 70, {}),
        ("packed append", 70, {**PAGED, **MLA}),
        exhaustive("keep", 9, {"num_layers": 2}),
        ("keep", 9, {**RING, "quantize": "int8"}),
        exhaustive("append", 70, RING),
        exhaustive("append", 1, {"value_dim": 32, "quantize": "fp8"}),
        exhaustive("keep", 1, {"batch_size": 1}),
        exhaustive("keep", 70, {**PAGED, **MLA}),
    ],
    ids=str,
)
def test_append_and_keep_work_in_place(form, count, kind):
    assert_in_place(*compile_form(form, count, **kind))


@pytest.mark.parametrize("options", [{}, exhaustive({"page_size": 64})], ids=str)
@WITH_AND_WITHOUT_THE_KERNEL
def test_scanned_steps_over_scanned_layers_work_in_place(name, options):
    def model(carry, _):
        return jax.lax.scan(
            lambda carry, layer: (step(*carry, name, layer=layer), None), carry, jnp.arange(8)
        )

    assert_in_place(
        *compile_function(lambda *carry: jax.lax.scan(model, carry, length=64)[0], num_layers=8, **options)
    )


@pytest.mark.parametrize("options", [exhaustive({}), {"page_size": 64}], ids=str)
def test_swapping_a_row_works_in_place(options):
    def swap(token, cache):
        fresh = step(token[:1], KVCache.create(**{**LARGE, "batch_size": 1, "capacity": 16}))[1]
        return cache.rewind(1).reset(cache.overflowed).put(jnp.argmax(cache.lengths)[None], fresh)

    assert_in_place(*compile_function(swap, **options))


@pytest.mark.parametrize(
    ("cached", "name"), [(True, "xla"), pytest.param(True, "cpu", marks=pytest.mark.native), (False, "xla")]
)
def test_prefill_memory_is_linear_in_the_tokens(cached, name):
    def prefill(token, cache):
        return step(token, cache if cached else None, name, mask=token[..., 0, 0] > 0)[0], cache

    short, long = (compile_function(prefill, count, capacity=16_384)[0] for count in (1638, 16_384))
    assert temporaries(long) <= 12 * temporaries(short)
    assert max(size for _, size in hlo.operations(long.as_text())) < 16_384**2


@pytest.mark.kernel
@pytest.mark.exhaustive
def test_cache_of_more_than_two_to_the_31_elements():
    """With the default back end, so on a GPU this is the kernel."""
    cache = KVCache.create(
        batch_size=2, capacity=2**18, num_kv_heads=1, head_dim=64, num_layers=40, quantize="int8"
    )
    assert internals.storage_of(cache).size > 2**31
    donating = jax.jit(jax_kv.attend, donate_argnums=3)
    assert ramp(cache, [1, 3], 6, attend=donating, layer=39)[0] == [[0], [0, 0.5, 1]]


@pytest.mark.parametrize(
    ("name", "kind"), [("xla", {"page_size": 16, "num_pages": 2048}), exhaustive(None, RING)], ids=str
)
def test_packed_memory_follows_the_tokens_and_not_the_rows(name, kind):
    short, long = (
        compile_form("packed", count, name, batch_size=rows, capacity=2048, **kind)[0]
        for rows, count in ((4, 2048), (500, 16_384))
    )
    assert temporaries(long) <= 10 * temporaries(short)
    # Nothing has an entry for each row and token, even inside a fusion.
    assert not [size for _, size in hlo.operations(long.as_text()) if size in (500 * 16_384, 499 * 16_384)]


@pytest.mark.parametrize("differentiated", [False, exhaustive(True)])
def test_segments_take_memory_linear_in_the_tokens(differentiated):
    def loss(token, ids):
        return jax_kv.attend(token, token, token, None, segment_ids=ids)[0].sum()

    function, shape = jax.jit(jax.grad(loss) if differentiated else loss), jax.ShapeDtypeStruct
    short, long = (
        function.lower(shape((1, count, 2, 64), BF16), shape((1, count), jnp.int32)).compile()
        for count in (2048, 16_384)
    )
    assert temporaries(long) <= 10 * temporaries(short)
    assert max(size for _, size in hlo.operations(long.as_text())) < 16_384**2 / 8


def test_a_step_moves_nothing_as_large_as_the_pool():
    def step(token, cache):
        def layer(index, cache):
            return jax_kv.attend(token, token, token, cache, layer=index, implementation="xla")[1]

        return jax.lax.fori_loop(0, 2, layer, cache)

    shape = {"batch_size": 2, "capacity": 2**20, "num_kv_heads": 1, "head_dim": 32, "num_layers": 2}
    cache = jax.eval_shape(lambda: jax_kv.KVCache.create(**shape, page_size=16))
    program = jax.jit(step, donate_argnums=1).lower(np.zeros((2, 1, 1, 32), BF16), cache).compile()
    assert not hlo.moves(program.as_text(), 2 * 2**20 // 16)


@pytest.mark.parametrize("operation", ["decode", exhaustive("put one row"), "put every row"])
def test_no_array_grows_faster_than_the_rows(operation):
    def largest(rows):
        def shaped(rows):
            shape = {"capacity": 32, "num_kv_heads": 1, "head_dim": 32}
            return jax.eval_shape(lambda: jax_kv.KVCache.create(batch_size=rows, page_size=16, **shape))

        if operation == "decode":
            program = jax.jit(jax_kv.attend).lower(*[np.zeros((rows, 1, 1, 32), BF16)] * 3, shaped(rows))
        else:
            count = 1 if operation == "put one row" else rows
            program = jax.jit(jax_kv.KVCache.put).lower(shaped(rows), np.arange(count), shaped(count))
        return max(size for _, size in hlo.operations(program.compile().as_text()))

    assert largest(16_384) <= 64 * largest(256)


def test_putting_one_row_loops_over_neither_the_rows_nor_the_pool():
    shape = {"capacity": 32, "num_kv_heads": 1, "head_dim": 32, "page_size": 16}
    cache, row = (jax.eval_shape(lambda n=n: jax_kv.KVCache.create(batch_size=n, **shape)) for n in (4096, 1))
    program = str(jax.make_jaxpr(jax_kv.KVCache.put)(cache, np.array([7]), row))
    assert "while[" not in program
    assert set(re.findall(r"\blength=(\d+)", program)) == {"1"}  # Of each `scan`.


@pytest.mark.parametrize("kind", [{"page_size": 16}, {"quantize": "int8"}], ids=str)
def test_put_needs_no_more_memory_in_a_larger_cache(kind):
    def needed(capacity):
        llama = {"capacity": capacity, "num_kv_heads": 8, "head_dim": 128, "num_layers": 32}
        target = jax.eval_shape(lambda: KVCache.create(batch_size=2, **llama, **kind))
        source = jax.eval_shape(lambda: KVCache.create(batch_size=1, **llama, page_size=16, num_pages=4))
        put = jax.jit(lambda target, source: target.put([1], source), donate_argnums=0)
        return temporaries(put.lower(target, source).compile())

    assert max(needed(4096), needed(131_072)) < 2**25


@pytest.mark.parametrize("capacity", [64, 100, 1000, 4096])
@pytest.mark.parametrize("kind", [{}, {"num_layers": 3}, {"quantize": "fp8"}], ids=str)
def test_mla_stores_its_keys_alone(capacity, kind):
    shape = {"batch_size": 2, "capacity": capacity, "num_kv_heads": 1, "head_dim": 576, "value_dim": 512}
    layouts = [{}, {"ring": True}, {"page_size": 16}, {"page_size": 64}] if capacity > 100 else [{}]
    keys = 2 * capacity * 576 * kind.get("num_layers", 1) * (1 if "quantize" in kind else 2)
    key_offsets = 2 * 576 * 4 * ("quantize" in kind)  # A float32 key for each row.
    for layout in layouts:
        options = {**shape, **kind, **layout, "values_in_keys": True}
        cache = jax.eval_shape(lambda options=options: KVCache.create(**options))
        assert keys <= cache.nbytes - key_offsets <= 1.05 * keys, layout
        assert (cache.batch_size, cache.dtype) == (2, jnp.bfloat16)
