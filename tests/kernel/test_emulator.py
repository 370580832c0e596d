"""The PTX emulator itself: short pieces of PTX whose results and hazards are known, and its selfcheck."""

import ml_dtypes
import numpy as np
import pytest

from tests.kernel import process
from tests.ptxsim import CARDS, InFlight, Misuse, OutOfRange, Race, Unsupported, cards, decoder, launch
from tests.ptxsim.global_memory import GlobalMemory, address_of
from tests.ptxsim.host import LaunchConfig

pytestmark = pytest.mark.kernel

# `tid` is the thread and `bid` the block. `x` is read-only and `y` is aliased. `mine_x`, `mine_y` and `mine`
# are the addresses of the thread's own 16 bytes in those two and in shared memory.
KERNEL = """
.extern .shared .align 16 .b8 smem[];
.visible .entry probe(.param .u64 first, .param .u64 second) {
    .reg .pred p, q; .reg .b16 h; .reg .b32 tid, bid, mine, a, b, c, d, %r<8>;
    .reg .b64 x, y, mine_x, mine_y, w;
    ld.param.u64 x, [first]; ld.param.u64 y, [second]; mov.u32 tid, %tid.x; mov.u32 bid, %ctaid.x;
    mad.wide.u32 mine_x, tid, 16, x; mad.wide.u32 mine_y, tid, 16, y; mad.lo.u32 mine, tid, 16, smem;
    BODY
    ret;
}
"""
THREAD = np.arange(128)
WORDS = np.random.default_rng(0).integers(2**32, size=(128, 4), dtype=np.uint32)
KEEP = "st.global.v4.b32 [mine_y], {a, b, c, d};"
READ = "ld.shared.v4.b32 {a, b, c, d}, [mine];"
COPY = "cp.async.cg.shared.global [mine], [mine_x], 16;"
WARP_SYNC = "bar.warp.sync 0xffffffff;"


def run(body, x=WORDS, y=None, *, threads=128, blocks=1, seed=0, starts_early=False):
    """The final contents of `y`, and the record of the launch."""
    memory = GlobalMemory([x, np.zeros((threads, 4), np.uint32) if y is None else y], [False, True])
    addresses = (address_of(0), address_of(1))
    config = LaunchConfig((blocks, 1, 1), (threads, 1, 1), 8192, addresses, {}, starts_early)
    record = launch.run(decoder.decode(KERNEL.replace("BODY", body)), config, memory, 128, seed)
    return memory.contents(1), record


def bits(number):
    return int(np.float32(number).view(np.uint32))


def predicate(code):
    return f"{code} selp.b32 d, 1, 0, p;"


@pytest.mark.parametrize(
    ("code", "operands", "expected"),
    [
        ("prmt.b32 d, a, b, 0xC4B3;", (0x80112233, 0x4455667F), 0x007FFF80),
        ("lop3.b32 d, a, b, c, 0x6A;", (0b1100, 0b1010, 0b0110), 0b1110),  # (a & b) ^ c
        ("lop3.b32 d, a, b, c, 0x17;", (0xF0, 0xCC, 0xAA), 0xFFFFFF17),  # These operands spell the table.
        ("lop3.b32 d, a, b, c, 0xEA;", (0xF0, 0xCC, 0xAA), 0xEA),
        ("lop3.b32 d, a, b, c, 0;", (0xF0, 0xCC, 0xAA), 0),
        ("shr.s32 d, a, 40;", (0x80000000,), 0xFFFFFFFF),
        ("popc.b32 d, a;", (0x8000F001,), 6),
        # 1.5 * (1 + 2**-7) is halfway between 0x3FC1 and 0x3FC2, so the sign of a tiny addend decides.
        ("fma.rn.bf16x2 d, a, b, c;", (0x3FC03FC0, 0x3F813F81, 0x80010001), 0x3FC13FC2),
        ("fma.rn.bf16x2 d, a, b, c;", (0x00030001, 0x7F007F00, 0x3F800000), 0x3F863C80),
        ("fma.rn.f16x2 d, a, b, c;", (0x00013E00, 0x78003C01, 0x00008001), 0x18003E01),
        ("mul.rn.bf16x2 d, a, b;", (0x00018002, 0x7F004000), 0x3C808004),
        ("mul.f16x2 d, a, b;", (0x00018002, 0x78004000), 0x18008004),
        ("sub.f16x2 d, a, b;", (0x64850003, 0x64800001), 0x45000002),
        ("sub.rn.bf16x2 d, a, b;", (0x43050003, 0x43000001), 0x40A00002),
        ("cvt.u16.u32 h, a; cvt.rn.f16x2.e4m3x2 d, h;", (0xFE01,), 0xDF001800),  # -448 and 2**-9
        ("cvt.rn.satfinite.e4m3x2.f32 h, a, b; cvt.u32.u16 d, h;", (bits(-np.inf), bits(1.0625)), 0xFE38),
        ("cvt.rn.satfinite.e4m3x2.f32 h, a, b; cvt.u32.u16 d, h;", (bits(np.nan), bits(500)), 0x7F7E),
        ("cvt.rn.bf16.f32 h, a; cvt.u32.u16 d, h;", (0x3F818000,), 0x3F82),
        ("cvt.rni.s32.f32 d, a;", (bits(-2.5),), 0xFFFFFFFE),
        ("cvt.rni.f32.f32 d, a;", (bits(3.5),), bits(4)),
        ("cvt.rni.sat.s8.f32 d, a;", (bits(-300),), 0xFFFFFF80),
        ("tanh.approx.f32 d, a;", (bits(-np.inf),), bits(-1)),
        ("ex2.approx.f32 d, a;", (bits(-149),), 1),
        ("ex2.approx.ftz.f32 d, a;", (bits(-149),), 0),
        ("lg2.approx.f32 d, a;", (1,), bits(-149)),
        ("lg2.approx.ftz.f32 d, a;", (1,), bits(-np.inf)),
        ("rcp.approx.ftz.f32 d, a;", (bits(-4),), bits(-0.25)),
        ("div.rn.f32 d, a, b;", (bits(1), bits(3)), 0x3EAAAAAB),
        ("div.full.f32 d, a, b;", (bits(2.0**127), bits(2.0**127)), bits(1)),
        ("div.approx.f32 d, a, b;", (bits(2.0**127), bits(2.0**127)), 0),
        ("div.approx.f32 d, a, b;", (bits(3), bits(4)), bits(0.75)),
        ("min.relu.s32 d, a, b;", (2**32 - 5, 7), 0),
        ("max.relu.s32 d, a, b;", (2**32 - 5, 7), 7),
        ("add.s16x2 d, a, b;", (0xFFFFFFFF, 0x00030002), 0x00020001),
        ("max.f32 d, a, b;", (bits(np.nan), bits(2)), bits(2)),
        (predicate("max.NaN.f32 d, a, b; testp.notanumber.f32 p, d;"), (bits(2), bits(np.nan)), 1),
        (predicate("testp.finite.f32 p, a;"), (bits(np.inf),), 0),
        (predicate("testp.subnormal.f32 p, a;"), (1,), 1),
        (predicate("testp.normal.f32 p, a;"), (0,), 1),
        (predicate("setp.eq.u32 p, a, 0; { .reg .pred p; setp.ne.u32 p, a, 0; }"), (0,), 1),
        ("{ .reg .b32 t; mov.b32 t, 5; { .reg .b32 t; mov.b32 t, 6; } add.s32 d, a, t; }", (1,), 6),
    ],
)
def test_arithmetic(code, operands, expected):
    x = np.zeros((128, 4), np.uint32)
    x[:, : len(operands)] = operands
    y, _ = run(f"ld.global.v4.b32 {{a, b, c, d}}, [mine_x]; {code} {KEEP}", x)
    assert set(y[:, 3].tolist()) == {expected}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.up.b32 d, tid, 2, 0, -1;", np.where(THREAD % 32 < 2, THREAD, THREAD - 2)),
        ("mov.b32 a, 31; mov.b32 b, -1; shfl.sync.idx.b32 d, tid, 5, a, b;", THREAD // 32 * 32 + 5),
        ("shfl.sync.bfly.b32 d, tid, 4, 31, -1;", THREAD ^ 4),
        (predicate("setp.lt.u32 q, tid, 40; vote.sync.any.pred p, q, -1;"), THREAD < 64),
        (predicate("setp.lt.u32 q, tid, 40; vote.sync.all.pred p, !q, -1;"), THREAD >= 64),
        ("setp.lt.u32 q, tid, 40; vote.sync.ballot.b32 d, q, -1;", np.repeat([2**32 - 1, 255, 0, 0], 32)),
        ("redux.sync.add.s32 d, tid, -1;", 496 + THREAD // 32 * 1024),
    ],
)
def test_exchanges_within_a_warp(code, expected):
    np.testing.assert_array_equal(run(code + KEEP)[0][:, 3], expected)


@pytest.mark.parametrize("code", ["bar.warp.sync 0xffff;", COPY.replace("16;", "16, 8;"), "ex3.f32 d, a;"])
def test_refuses_what_it_does_not_model(code):
    with pytest.raises(Unsupported):
        run(code)


@pytest.mark.parametrize("space", [".global", ".shared", "generic global", "generic shared"])
@pytest.mark.parametrize(
    ("form", "registers", "size"),
    [
        (".b8", "h", 1),
        (".b16", "h", 2),
        (".v4.b8", "{a, b, c, d}", 4),
        (".v2.b32", "{a, b}", 8),
        (".v4.b32", "{a, b, c, d}", 16),
    ],
)
def test_predicated_loads_and_stores(space, form, registers, size):
    """Odd threads move `size` bytes from `x` through the space. Even threads hold wild addresses."""
    modifier, address = {
        ".global": (".global", "mov.b64 w, mine_y;"),
        ".shared": (".shared", "cvt.u64.u32 w, mine;"),
        "generic global": ("", "mov.b64 w, mine_y;"),
        "generic shared": ("", "cvt.u64.u32 w, mine; cvta.shared.u64 w, w;"),
    }[space]
    y, _ = run(f"""
        and.b32 a, tid, 1; setp.ne.u32 p, a, 0; {address} @!p mov.b64 w, 3;
        @p ld.global.nc{form} {registers}, [mine_x]; @p st{modifier}{form} [w], {registers};
        mov.b16 h, 0; mov.b32 a, 0; mov.b32 b, 0; mov.b32 c, 0; mov.b32 d, 0;
        @p ld{modifier}{form} {registers}, [w]; st.global{form} [mine_y], {registers};
    """)
    moved = (THREAD[:, None] % 2 == 1) & (np.arange(16) < size)
    np.testing.assert_array_equal(y.view(np.uint8), WORDS.view(np.uint8) * moved)


@pytest.mark.parametrize(
    ("copy", "words"),
    [
        ("cp.async.cg.shared.global.L2::128B [mine], [mine_x], 16, b;", 4),
        ("cp.async.cg.shared.global.L2::cache_hint.L2::256B [mine], [mine_x], 16, b, w;", 4),
        ("cp.async.cg.shared.global [mine], [mine_x], 16, p;", 4),
        ("shr.u32 b, b, 2; cp.async.ca.shared.global [mine], [mine_x], 4, b;", 1),
    ],
)
def test_copy_of_no_bytes_fills_with_zeros_and_reads_nothing(copy, words):
    y, record = run(f"""
        createpolicy.fractional.L2::evict_first.b64 w, 1.0; st.shared.v4.b32 [mine], {{7, 7, 7, 7}};
        setp.ge.u32 p, tid, 50; selp.b32 b, 0, 16, p; @p mov.b64 mine_x, 1;
        setp.lt.u32 q, tid, 100; {copy.replace("cp.async", "@q cp.async")} cp.async.wait_all; {READ} {KEEP}
    """)
    expected = np.full((128, 4), 7, np.uint32)
    expected[:50, :words], expected[50:100, :words] = WORDS[:50, :words], 0
    np.testing.assert_array_equal(y, expected)
    assert record.loaded_bytes == 50 * 4 * words


def test_copy_checks_its_source():
    with pytest.raises(OutOfRange):
        run("cp.async.cg.shared.global [mine], [mine_x+16], 16, 16; cp.async.wait_all;")


def test_empty_groups_count():
    start = f"{COPY} cp.async.commit_group; cp.async.commit_group;"
    np.testing.assert_array_equal(run(f"{start} cp.async.wait_group 1; {READ} {KEEP}")[0], WORDS)
    with pytest.raises(Race, match="in flight"):
        run(f"{start} cp.async.wait_group 2; {READ}")


def lone_warps(before_wait, after_wait, read):
    """Warp `n` makes `n + 1` rounds of copying and reading, so the warps part ways."""
    return f"""
        shr.u32 %r0, tid, 5; xor.b32 %r1, mine, 16;
        AGAIN: {COPY} cp.async.commit_group; {before_wait} cp.async.wait_group 0; {after_wait}
        {read} {WARP_SYNC} sub.s32 %r0, %r0, 1; setp.ge.s32 p, %r0, 0; @p bra AGAIN; {KEEP}
    """


LDMATRIX = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {a, b, c, d}, [mine];"
READ_NEIGHBOUR = READ.replace("mine", "%r1")


@pytest.mark.parametrize(
    ("sync", "read", "expected"),
    [
        (WARP_SYNC, LDMATRIX, WORDS.reshape(4, 4, 32).swapaxes(1, 2).reshape(128, 4)),
        (WARP_SYNC, READ_NEIGHBOUR, WORDS[THREAD ^ 1]),
        ("shr.u32 a, tid, 5; bar.sync a, 32;", READ_NEIGHBOUR, WORDS[THREAD ^ 1]),
        ("", READ, WORDS),
    ],
)
def test_warps_work_alone(sync, read, expected):
    np.testing.assert_array_equal(run(lone_warps("", sync, read))[0], expected)


@pytest.mark.parametrize("read", [LDMATRIX, READ_NEIGHBOUR])
@pytest.mark.parametrize("too_early", ["", WARP_SYNC])
def test_a_wait_covers_only_the_lanes_own_copies(read, too_early):
    with pytest.raises(Race, match="another lane"):
        run(lone_warps(too_early, "", read))


def test_warp_sync_does_not_order_two_warps():
    with pytest.raises(Race, match="no barrier"):
        run(f"{COPY} cp.async.wait_all; {WARP_SYNC} xor.b32 mine, mine, 512; {READ}")


@pytest.mark.parametrize(("kind", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_and_mma_multiply_matrices(kind, dtype, transposed):
    random = np.random.default_rng(0)
    left, right = random.integers(-8, 8, (16, 16)), random.integers(-8, 8, (16, 8))
    x = np.zeros((128, 8), dtype)
    x[:32] = np.concatenate([left[:, :8], left[:, 8:]])
    x[32:48] = right if transposed else np.concatenate([right[:8].T, right[8:].T])
    y, _ = run(
        f"""
        {COPY} cp.async.wait_all; bar.sync 0; mad.lo.u32 mine, %laneid, 16, smem;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r0, %r1, %r2, %r3}}, [mine];
        ldmatrix.sync.aligned.m8n8.x2{".trans" * transposed}.shared.b16 {{%r4, %r5}}, [mine+512];
        mov.b32 a, 0f3F800000;
        mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
            {{a, b, c, d}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{a, a, a, a}};
        {KEEP}
        """,
        x,
    )
    lane, register = THREAD[:, None] % 32, np.arange(4)
    expected = (left @ right + 1)[lane // 4 + register // 2 * 8, lane % 4 * 2 + register % 2]
    np.testing.assert_array_equal(y.view(np.float32), expected)


FULL, EMPTY = "[smem+4096]", "[smem+4104]"
FENCE = "fence.proxy.async;"
ARRIVE_LATER = f"cp.async.mbarrier.arrive.noinc.shared.b64 {FULL};"
ARRIVE = f"mbarrier.arrive.shared.b64 _, {FULL};"
WAIT = f"mbarrier.try_wait.parity.shared.b64 p, {FULL}, %r0;"
WAIT_FOR_SPACE = f"mbarrier.try_wait.parity.shared.b64 p, {EMPTY}, 0;"
SMALL_NUMBERS = np.random.default_rng(1).integers(-8, 8, (2, 128, 8)).astype(np.float16)


def pipeline(produce, consume, between=WAIT_FOR_SPACE):
    """Warpgroup 1 fills one stage twice. Warpgroup 0 multiplies ones by each filling, and sums."""
    descriptor = 1024 >> 4 | 128 >> 4 << 16  # The start of shared memory, and the step between k's halves.
    body = f"""
        setp.eq.u32 p, tid, 0;
        @p mbarrier.init.shared.b64 {FULL}, 128; @p mbarrier.init.shared.b64 {EMPTY}, 128; bar.sync 0;
        setp.lt.u32 p, tid, 128; @p bra CONSUMER;
        sub.u32 mine, mine, 2048;
        cp.async.cg.shared.global [mine], [mine_x+-2048], 16; {produce} {between} {COPY} {produce} ret;
        CONSUMER: mov.b32 %r0, 0; mov.b32 %r1, 0x3C003C00;
        mov.b32 a, 0; mov.b32 b, 0; mov.b32 c, 0; mov.b32 d, 0;
        AGAIN: {consume} wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
            {{a, b, c, d}}, {{%r1, %r1, %r1, %r1}}, {descriptor}, 1, 1, 1, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        mbarrier.arrive.shared.b64 _, {EMPTY};
        add.s32 %r0, %r0, 1; setp.lt.s32 p, %r0, 2; @p bra AGAIN; {KEEP}
    """
    return run(body, SMALL_NUMBERS, threads=256)[0][:128].view(np.float32)


@pytest.mark.parametrize(
    ("produce", "consume"),
    [
        (ARRIVE_LATER, WAIT + FENCE),
        (f"cp.async.commit_group; {ARRIVE_LATER} cp.async.wait_all;", WAIT + FENCE),
        (f"cp.async.wait_all; {FENCE} {ARRIVE}", WAIT),
    ],
)
def test_a_producer_feeds_wgmma(produce, consume):
    column_sums = SMALL_NUMBERS[:, :16].reshape(4, 8, 8).sum((0, 2))
    expected = column_sums[THREAD[:, None] % 4 * 2 + np.arange(4) % 2]
    np.testing.assert_array_equal(pipeline(produce, consume), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ARRIVE_LATER, WAIT), "no proxy fence"),
        ((ARRIVE_LATER, FENCE + WAIT), "no proxy fence"),
        ((ARRIVE_LATER + FENCE, WAIT), "no proxy fence"),
        ((f"cp.async.wait_all; {ARRIVE}", WAIT), "no proxy fence"),
        ((FENCE + ARRIVE, WAIT + FENCE), "in flight"),
        ((ARRIVE_LATER, WAIT + FENCE, ""), "in flight"),
    ],
)
def test_a_faulty_producer_or_consumer_races(arguments, message):
    with pytest.raises(Race, match=message):
        pipeline(*arguments)


ONE_BARRIER = f"setp.eq.u32 p, tid, 0; @p mbarrier.init.shared.b64 {FULL}, 128; bar.sync 0; mov.b32 %r0, 0;"


def test_a_copy_is_in_flight_until_its_phase_is_observed():
    with pytest.raises(InFlight):
        run(f"{ONE_BARRIER} {COPY} {ARRIVE_LATER}")


def test_an_arrival_after_copies_does_not_publish_stores():
    with pytest.raises(Race, match="follows a store"):
        run(f"{ONE_BARRIER} st.shared.b32 [mine], 1; {ARRIVE_LATER} {WAIT} xor.b32 mine, mine, 512; {READ}")


LOADS = ["ld.global.b32 a, [mine_y];", "cp.async.cg.shared.global [mine], [mine_y], 16; cp.async.wait_all;"]


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("storer", range(3))  # Whatever the order of blocks, it is first, second and last.
@pytest.mark.parametrize("loaders", ["setp.ne.u32 q, bid, 9;", "not.pred q, p;"])
def test_a_store_races_with_another_blocks_load(load, storer, loaders):
    body = f"setp.eq.u32 p, bid, {storer}; {loaders} @q {load} @p st.global.b8 [mine_y+3], VALUE;"
    with pytest.raises(Race, match="loads what another block stores"):
        run(body.replace("VALUE", "1"), blocks=3)
    run(body.replace("VALUE", "0"), blocks=3)  # The byte is 0 already.


def test_blocks_update_neighbouring_bytes_of_an_aliased_operand():
    body = "cvt.u64.u32 w, bid; add.s64 w, w, mine_y; ld.global.u8 a, [w]; not.b32 a, a; st.global.u8 [w], a;"
    y, _ = run(body, y=WORDS, blocks=3)
    np.testing.assert_array_equal(y, WORDS ^ np.array([0xFFFFFF, 0, 0, 0], np.uint32))


def test_non_coherent_load_after_a_store():
    with pytest.raises(Misuse, match="non-coherent"):
        run("st.global.b32 [mine_y], 1; ld.global.nc.b32 a, [mine_y];")


def test_a_dependent_launch_copies_only_after_its_wait():
    rest = f"cp.async.wait_all; {READ} {KEEP}"
    np.testing.assert_array_equal(run(f"griddepcontrol.wait; {COPY} {rest}", starts_early=True)[0], WORDS)
    with pytest.raises(Misuse, match="griddepcontrol"):
        run(f"{COPY} griddepcontrol.wait; {rest}", starts_early=True)


def test_traffic_of_each_operand():
    _, record = run("""
        setp.lt.u32 p, tid, 10; @p ld.global.v2.b32 {a, b}, [mine_x]; ld.global.b32 c, [x];
        selp.b64 w, x, y, p; ld.global.b32 d, [w+12]; @!p st.global.b16 [mine_y+4], 1;
    """)
    x, y = record.operands
    assert record.name == "probe"
    assert (x.loaded_bytes, x.stored_bytes, y.loaded_bytes, y.stored_bytes) == (80 + 4 + 4, 0, 4, 2 * 118)
    assert x.loaded.sum(0).tolist() == [10, 10, 0, 1]
    np.testing.assert_array_equal(y.stored, (THREAD[:, None] >= 10) & (np.arange(4) == 1))


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_devices_describe_their_card(card):
    first, _ = cards.devices(card, 2)
    assert first.compute_capability == "{}.{}".format(*card.capability)
    assert (first.core_count, first.shared_memory_per_block_optin) == (
        card.multiprocessors,
        card.shared_bytes,
    )


# `words` choose among the checks, by their names.
@pytest.mark.parametrize(
    ("card", "words"),
    [
        pytest.param("h100", ["new_ref", "bool", "bf16x2", "dependent", "no fence"], id="h100-few"),
        *(pytest.param(card, [], id=card, marks=pytest.mark.exhaustive) for card in ("a100", "h100")),
        pytest.param("b200", [], id="b200", marks=[pytest.mark.exhaustive, pytest.mark.repeated]),
    ],
)
def test_selfcheck(card, words):
    printed = process.run("tests.ptxsim.selfcheck", card, *words)
    others = {"a100": ["Triton's products"], "h100": ["Triton's products", "32-byte swizzle"]}
    assert all(word in printed for word in words or others.get(card, []))
