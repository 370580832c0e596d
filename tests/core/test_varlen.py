"""`flash_attn_varlen_func`: edges, derivatives, guards. The parity suite has the grid."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from benchmarks.pretrained import PYTHIA, prose
from jax_kv import CacheOverflowError, RoPE, UnsupportedError, attend, flash_attn_varlen_func, load_model
from tests import hlo, internals
from tests.core.forms import offsets
from tests.core.helpers import BF16, assert_close, tokens
from tests.marks import only

ROWS, TOTAL_Q, TOTAL_K, HEADS, KV_HEADS, DIM = 5, 300, 330, 4, 2, 32
# Each sequence's queries, then its keys.
LENGTHS = {
    "mixed": ([140, 1, 0, 70, 33], [150, 40, 9, 20, 0]),
    "to the last token": ([2, 0, 161, 97, 40], [1, 0, 130, 166, 33]),
    "one sequence": ([0, 0, 0, 0, 300], [0, 0, 0, 0, 330]),
    "all empty": ([0] * 5, [0] * 5),
}
MASKS = {
    "full": {},
    "causal": {"causal": True, "window_size": (-5, 7)},
    "window": {"window_size": (20, 3)},
    "open to the right": {"window_size": (0, -2)},
}
SCORING = {"softmax_scale": 0.2, "softcap": 3.0, "alibi_slopes": np.arange(20.0).reshape(ROWS, HEADS) / 100}


def draw(name="mixed", dtype=jnp.float32):
    """`(q, k, v)` and a cotangent, all with NaN at padding, and the offsets."""
    rng, (cu_q, cu_k) = np.random.default_rng(0), map(offsets, LENGTHS[name])
    q, d_out = tokens(rng, 2, TOTAL_Q, HEADS, 1, DIM, dtype)[0]
    k, v = (x[0] for x in tokens(rng, 1, TOTAL_K, 1, KV_HEADS, DIM, dtype)[1:])
    q[cu_q[-1] :] = d_out[cu_q[-1] :] = k[cu_k[-1] :] = v[cu_k[-1] :] = np.nan
    return (q, k, v), d_out / 4, (cu_q, cu_k)


def varlen(q, k, v, cu_q, cu_k, **options):
    return flash_attn_varlen_func(q, k, v, cu_q, cu_k, len(q), TOTAL_K, **{"implementation": "xla"} | options)


def dense(q, k, v, cu_q, cu_k, causal=False, window_size=(-1, -1), softmax_scale=DIM**-0.5, **scoring):
    """Every query against every key, under one mask."""
    (i, row_q), (j, row_k) = (
        (n := jnp.arange(len(x)), (n[:, None] >= cu[1:]).sum(1)) for x, cu in ((q, cu_q), (k, cu_k))
    )
    q, k, v = (jnp.nan_to_num(x.astype(float)) for x in (q, k, v))
    k, v = (x.repeat(HEADS // KV_HEADS, 1) for x in (k, v))
    own = jnp.minimum(row_q, ROWS - 1)
    ahead = j - (i + jnp.asarray(cu_k - cu_q)[own + 1])[:, None]
    left, right = (np.inf if side < 0 else side for side in (window_size[0], 0 if causal else window_size[1]))
    seen = (row_q[:, None] == row_k) & (row_k < ROWS) & (ahead >= -left) & (ahead <= right)
    logits = jnp.einsum("thd,shd->hts", q, k) * softmax_scale
    if scoring:
        logits = scoring["softcap"] * jnp.tanh(logits / scoring["softcap"])
        logits -= jnp.asarray(scoring["alibi_slopes"])[own].T[..., None] * abs(ahead)
    return jnp.einsum("hts,shd->thd", jax.nn.softmax(jnp.where(seen, logits, -1e30)) * seen, v)


@functools.cache
def with_gradients(function, **options):
    """A compiled `(out, dq, dk, dv, gradients of the scoring)`, with traced offsets."""

    def run(qkv, d_out, cu_seqlens, scoring):
        out, pull = jax.vjp(
            lambda qkv, scoring: function(*qkv, *cu_seqlens, **scoring, **options), qkv, scoring
        )
        d_qkv, d_scoring = pull(jnp.nan_to_num(d_out).astype(out.dtype) if function is dense else d_out)
        return out, *d_qkv, d_scoring

    return jax.jit(run)


def assert_like_dense(got, expected):
    """The gradients are sums of many terms, so their tolerance follows their size."""
    assert_close(got[0], expected[0])
    step = max(2 * float(jnp.finfo(got[0].dtype).eps), 2e-5)
    for ours, theirs in zip(*(jax.tree.leaves(each[1:]) for each in (got, expected)), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=step * abs(theirs).max(), equal_nan=False)


@pytest.fixture(autouse=True)
def _float32_in_full():
    with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
        yield


@pytest.mark.parametrize("mask", only(["causal"], MASKS))
def test_output_and_all_gradients(mask):
    for name in LENGTHS:
        with jax.enable_x64():  # In float32 the dense formula would use up the tolerance by itself.
            expected = with_gradients(dense, **MASKS[mask])(*draw(name), SCORING)
        assert_like_dense(with_gradients(varlen, **MASKS[mask])(*draw(name), SCORING), expected)


def test_every_back_end_gives_the_output_and_gradients(implementation):
    for name in ("mixed", "to the last token"):
        got = with_gradients(varlen, **MASKS["window"], implementation=implementation)(*draw(name, BF16), {})
        assert_like_dense(got, with_gradients(dense, **MASKS["window"])(*draw(name, BF16), {}))


@pytest.mark.exhaustive
def test_the_tiles_for_long_sequences():
    total = internals.LARGEST_BACKWARD_TILES_FROM + 60
    q, k, v = (x[0] for x in tokens(np.random.default_rng(0), 1, total, HEADS, KV_HEADS, DIM, jnp.float32))
    arguments = (q[:400], k, v), q[-400:], (offsets([0, 3, 300, 97, 0]), offsets([0, 5, total - 9, 4, 0])), {}

    def unbounded(*arguments):
        return flash_attn_varlen_func(*arguments, total, total, implementation="xla")

    assert_like_dense(with_gradients(unbounded)(*arguments), with_gradients(dense)(*arguments))


def gradient_errors(function, q, k, v):
    """How far causal attention's gradients are from float64, as multiples of how far plain float32's are."""
    d_out = np.random.default_rng(0).normal(size=q.shape).astype(np.float32)

    def plain(dtype):
        query, key, value, cotangent = (x.astype(dtype).swapaxes(0, 1) for x in (q, k, v, d_out))
        scale = dtype(q.shape[-1] ** -0.5)
        logits = np.where(np.tri(len(q), dtype=bool), query @ key.mT * scale, -np.inf)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        d_weights = cotangent @ value.mT
        d_logits = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale
        return np.stack([d_logits @ key, d_logits.mT @ query, weights.mT @ cotangent]).swapaxes(1, 2)

    def error(gradients):
        return np.linalg.norm((np.stack(gradients) - plain(np.float64)).reshape(3, -1), axis=1)

    ours = jax.jit(jax.grad(lambda *qkv: (function(*qkv) * d_out).sum(), (0, 1, 2)))(q, k, v)
    return error(ours) / error(plain(np.float32))


def one_sequence(q, k, v, causal=True, implementation=None):
    ends = [0, len(q)]
    return flash_attn_varlen_func(
        q, k, v, ends, ends, len(q), len(q), causal=causal, implementation=implementation
    )


def without_a_cache(q, k, v, causal=True):
    return attend(q[None], k[None], v[None], None, causal=causal)[0][0]


@pytest.mark.parametrize("function", [one_sequence, without_a_cache])
def test_gradients_where_queries_and_keys_share_a_large_offset(function):
    """As in pythia-70m's last layer, whose logits are about 100,000 and differ by a few."""
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(3, 150, 2, 64)).astype(np.float32)
    offset = rng.normal(size=(2, 64)).astype(np.float32)
    assert gradient_errors(function, q + 300 * offset, k / 100 + 40 * offset, v).max() < 2


@pytest.mark.download
@pytest.mark.exhaustive
def test_gradients_in_pythias_last_layer():
    model, inputs = load_model(PYTHIA, dtype="float32"), []
    attention = model.layers[-1].attention
    model.layers[-1].attention = lambda x, cache, **_: (inputs.append(x) or x, cache)
    model.hidden(np.array([prose(PYTHIA)[:128]]), None)
    q, k, v = (project(inputs[0]) for project in (attention.query, attention.key, attention.value))
    q, k = (RoPE(rotary_dim=16)(x, np.arange(128)) for x in (q, k))
    assert gradient_errors(one_sequence, *(np.asarray(x[0]) for x in (q, k, v))).max() < 2


def assert_even_weights(function, dtype):
    """Four equal logits of 72 million, to which float32 cannot add the logarithm of 4."""
    q, v = np.full((4, 1, 64), 3000, dtype), np.ones((4, 1, 64), dtype)
    gradients = jax.jit(jax.grad(lambda *qkv: function(*qkv, causal=False).sum(), (0, 1, 2)))(q, q, v)
    np.testing.assert_array_equal(np.array(gradients, np.float32), np.float32([0 * q, 0 * q, v]))


def test_gradients_at_huge_logits(implementation):
    assert_even_weights(functools.partial(one_sequence, implementation=implementation), np.float16)


def test_gradients_at_huge_logits_in_float32():
    assert_even_weights(one_sequence, np.float32)
    assert_even_weights(without_a_cache, np.float32)


def test_nan_stays_in_its_sequence(implementation):
    run = with_gradients(varlen, **MASKS["window"], implementation=implementation)
    qkv, d_out, cu_seqlens = draw("to the last token", BF16)
    clean, each = run(qkv, d_out, cu_seqlens, {}), [cu_seqlens[n] for n in (0, 0, 1, 1)]
    for row in (0, 3, 4):
        spoilt = [x.copy() for x in (d_out, *qkv)]
        for x, cu in zip(spoilt, each, strict=True):
            x[cu[row] : cu[row + 1]] = np.nan
        got = run(tuple(spoilt[1:]), spoilt[0], cu_seqlens, {})
        for *pair, cu in zip(got[:4], clean[:4], each, strict=True):
            (ours, before), own = np.array(pair, np.float32), np.s_[cu[row] : cu[row + 1]]
            assert np.isnan(ours[own]).any()
            np.testing.assert_array_equal(np.delete(ours, own, 0), np.delete(before, own, 0))


@pytest.mark.parametrize("side", [0, 1], ids=["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(("entry", "offset"), [(0, 1), (4, 5), (4, -1), (4, 331), (5, 2**31 - 1)])
def test_bad_offsets_raise_or_give_nan_from_their_sequence_on(side, entry, offset):
    qkv, d_out, good = draw("to the last token")
    bad = tuple(cu.copy() for cu in good)
    bad[side][entry] = offset
    with pytest.raises(ValueError, match=f"cu_seqlens_{'qk'[side]} must start at 0, never fall, and end"):
        varlen(*qkv, *bad)
    got, clean = (with_gradients(varlen, **MASKS["causal"])(qkv, d_out, cu, SCORING) for cu in (bad, good))
    for ours, before, n in zip(got[:4], clean[:4], (0, 0, 1, 1), strict=True):
        sound = good[n][max(entry - 1, 0)]
        np.testing.assert_array_equal(ours[:sound], before[:sound])
        assert np.isnan(ours[sound:]).all()
    assert np.isnan(got[4]["softmax_scale"])


def test_a_max_seqlen_that_is_too_small_raises_or_changes_nothing():
    qkv, _, cu_seqlens = draw()
    with pytest.raises(ValueError, match="max_seqlen_q is 139, but sequence 0 has 140"):
        flash_attn_varlen_func(*qkv, *cu_seqlens, 139, 150)
    with pytest.raises(ValueError, match="max_seqlen_k is 149, but sequence 0 has 150"):
        flash_attn_varlen_func(*qkv, *cu_seqlens, 140, 149)
    out = jax.jit(flash_attn_varlen_func, static_argnums=5)(*qkv, *cu_seqlens, 1, 1)
    assert_close(out, jax.jit(dense)(*qkv, *cu_seqlens))


def small(total_q=6, total_k=6):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(n, 1, 8)).astype(np.float32) for n in (total_q, total_k, total_k)]


@pytest.mark.parametrize(("total_q", "total_k"), [(0, 1), (1, 0)])
def test_arrays_with_no_tokens(total_q, total_k):
    qkv = small(total_q, total_k)
    out, pull = jax.vjp(lambda *qkv: varlen(*qkv, [0, total_q], [0, total_k]), *qkv)
    for result, like in zip((out, *pull(qkv[0])), (qkv[0], *qkv), strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(like), strict=True)


def in_pages(k, v, cu_k, size=16):
    """Shuffled pages with NaN in the unused slots, and a table with -1 in the unused entries."""
    table = np.random.default_rng(0).permutation(ROWS * 10).reshape(ROWS, 10)
    pools = np.full((2, table.size, size, KV_HEADS, DIM), np.nan, k.dtype)
    for row, count in enumerate(np.diff(cu_k)):
        page, slot = np.divmod(np.arange(count), size)
        pools[:, table[row, page], slot] = np.stack([k, v])[:, cu_k[row] : cu_k[row + 1]]
        table[row, -(-count // size) :] = -1
    return *pools, table


def test_pages_and_pages_that_do_not_exist(implementation):
    (q, k, v), _, (cu_q, cu_k) = draw(dtype=BF16)
    *pools, table = in_pages(k, v, cu_k)
    call = functools.partial(varlen, q, *pools, cu_q, causal=True, **SCORING, implementation=implementation)
    jitted, expected = jax.jit(call), np.array(dense(q, k, v, cu_q, cu_k, causal=True, **SCORING))
    assert_close(jitted(cu_k, block_table=table), expected)

    expected[: cu_q[1]] = np.nan
    too_long = offsets([161, *np.diff(cu_k)[1:]])
    for lengths, page in ((cu_k, -1), (cu_k, table.size), (too_long, 0)):
        table[0, 9] = page
        assert_close(jitted(lengths, block_table=table), expected)
        if implementation == "xla":
            with pytest.raises(CacheOverflowError, match=f"Sequence 0 has {lengths[1]} keys"):
                call(lengths, block_table=table)


@pytest.mark.parametrize("name", ["q", "k", "v", "softmax_scale"])
def test_a_derivative_that_is_not_offered_is_an_error(name):
    given = dict(zip("qkv", small(), strict=True)) | {"softmax_scale": np.float32(1)}
    x = given[name]

    def packed(x):
        return jnp.square(varlen(**given | {name: x}, cu_q=[0, 6], cu_k=[0, 6])).sum()

    def paged(x):
        q, k, v, scale = (given | {name: x}).values()
        return varlen(q, k[None], v[None], [0, 6], [0, 6], softmax_scale=scale, block_table=[[0]]).sum()

    for derivative in (jax.grad(paged), lambda x: jax.jvp(paged, (x,), (x,))):
        with pytest.raises(UnsupportedError, match="no gradients with block_table"):
            derivative(x)
    for function in (packed, jax.grad(packed)):
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(function, (x,), (x,))
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(lambda x: jax.grad(packed)(x).sum())(x)


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs two devices")
@pytest.mark.parametrize("name", ["xla", None])
def test_gradients_under_vmap_and_shard_map(name):
    """The two batches differ in their loops' lengths, and share a scale and a cap."""
    batches = jax.tree.map(lambda *each: np.stack(each), draw("mixed"), draw("to the last token"))

    def losses(function, batches, scoring):
        def loss(qkv, d_out, cu_seqlens):
            return (function(*qkv, *cu_seqlens, **scoring) * jnp.nan_to_num(d_out)).sum()

        return jax.vmap(loss)(*batches)

    def gradients(function):
        return jax.jit(jax.grad(lambda x, y: function((x, *batches[1:]), y).sum(), (0, 1)))(
            batches[0], SCORING
        )

    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    ours = functools.partial(losses, functools.partial(varlen, implementation=name))
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    zero = np.zeros((), np.float32)
    assert_like_dense((zero, gradients(sharded)), (zero, gradients(functools.partial(losses, dense))))


def test_memory_is_linear_in_the_tokens():
    total, rows = 2**17, 512
    q, cu = jax.ShapeDtypeStruct((total, 2, 16), jnp.float32), jax.ShapeDtypeStruct((rows + 1,), jnp.int32)

    def loss(q, k, v, cu):
        return flash_attn_varlen_func(q, k, v, cu, cu, total, total, causal=True, implementation="xla").sum()

    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(q, q, q, cu).compile()
    assert max(size for _, size in hlo.operations(compiled.as_text())) == q.size
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * q.size * 4


def test_the_backward_pass_visits_only_tiles_that_a_query_sees(monkeypatch):
    visited = internals.record_backward_tiles(monkeypatch)
    q, k, v = small(1024, 1024)
    cu = offsets([512, *[8] * 60])

    def loss(q):
        return flash_attn_varlen_func(q, k, v, cu, cu, 512, 512, causal=True).sum()

    jax.block_until_ready(jax.jit(jax.grad(loss))(q))
    jax.effects_barrier()
    assert sorted(visited) == [(32 * 32, True)] * 60 + [(128 * 128, True)] * (1 + 2 + 3 + 4)


Q, K, V = small()
PAGED = {"k": K[None], "v": V[None], "block_table": [[0], [0]]}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dropout_p": 0.1}, UnsupportedError, "dropout_p must be 0"),
        ({"return_attn_probs": True}, UnsupportedError, "return_attn_probs must be False"),
        ({"q": Q[None]}, ValueError, r"q must be of shape \[total_q, H, D\]"),
        ({"v": V[:5]}, ValueError, r"v must be of shape \[6, 1, 8\]"),
        ({"k": K.astype(BF16)}, TypeError, "k is bfloat16, but q is float32"),
        ({"k": K.repeat(2, 1), "v": V.repeat(2, 1)}, ValueError, "q has 1 heads and k has 2"),
        ({"k": K[:, :0], "v": V[:, :0]}, ValueError, "Only the tokens of q and k may be empty"),
        ({"cu_seqlens_q": [0]}, ValueError, "cu_seqlens_q must have at least 2 entries"),
        ({"cu_seqlens_q": [0.0, 2.0, 6.0]}, TypeError, "cu_seqlens_q must be int"),
        ({"cu_seqlens_k": [0, 6]}, ValueError, r"cu_seqlens_k must be of shape \[3\]"),
        ({"max_seqlen_k": 4.0}, TypeError, "max_seqlen_k must be int"),
        ({"window_size": 4}, ValueError, "window_size must be a pair"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size must be a Python int"),
        ({"softcap": -1.0}, ValueError, "softcap must be a finite positive"),
        ({"alibi_slopes": np.ones((3, 1))}, ValueError, r"alibi_slopes must be .* \[2, 1\]"),
        ({"block_table": [[0], [0]]}, ValueError, r"k, with block_table, must be of shape \[pages"),
        (PAGED | {"block_table": [[0]]}, ValueError, r"block_table must be of shape \[2, pages\]"),
        (PAGED | {"cu_seqlens_k": [0, 4, 3]}, ValueError, "cu_seqlens_k must start at 0 and never fall"),
        ({"implementation": "pallas_interpret"}, UnsupportedError, "cannot run"),
    ],
)
def test_bad_arguments(changes, error, message):
    given = {"q": Q, "k": K, "v": V, "cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 2, 6]}
    with pytest.raises(error, match=message):
        flash_attn_varlen_func(**given | {"max_seqlen_q": 4, "max_seqlen_k": 4} | changes)


@pytest.mark.parametrize("option", [{"dropout_p": 0.0}, {"return_attn_probs": False}, {"causal": True}])
def test_options_that_decide_the_program_cannot_be_traced(option):
    with pytest.raises(TypeError, match=f"{next(iter(option))}.*static"):
        jax.jit(flash_attn_varlen_func)(Q, K, V, np.array([0, 6]), np.array([0, 6]), 6, 6, **option)
