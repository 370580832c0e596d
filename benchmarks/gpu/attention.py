"""The races of one attention step on a GPU."""

import dataclasses
import functools
import importlib.util

from benchmarks.gpu import jax_side, torch_side
from benchmarks.gpu.runner import Enter, Plan, sized
from benchmarks.race import MEMORY, OURS, Bound, Race
from benchmarks.workload import KINDS, Workload
from torch_ref.providers import is_installed

_FLASH = "flash-attn"  # Contestants with this in their name run flash-attn 2, unless they have the next.
_FLASH_3 = "flash-attn 3"
Calls = dict[str, tuple[object, Enter]]  # By a peer's name: whether it can run, and its call.


def full(rows: int, length: int, **options: int) -> Workload:
    """Rows that fill their capacity."""
    return Workload((length,) * rows, length, **options)


def prefill(tokens: int) -> Workload:
    return full(1, tokens, tokens=tokens)


RAGGED = Workload((16_384, *[128] * 15), 16_384)
# Many short rows and a few long ones, in no order, as on a server.
_MIXED = Workload(tuple(round(4096 / 64 ** (row * 27 % 64 / 63)) for row in range(64)), 4096)
_PAGED = "pages of 64"


def peers(work: Workload) -> dict[str, Enter]:
    """Every call that suits the workload. Which is the fastest depends on the shapes, so all are raced."""
    list_calls = _mla_calls if work.latent else _packed_calls if work.chunk else _plain_calls
    return {name: enter for name, (suits, enter) in list_calls(work).items() if suits}


def _mla_calls(work: Workload) -> Calls:
    return {
        "FlashMLA": (importlib.util.find_spec("flash_mla"), torch_side.flash_mla),
        "FlashInfer": (importlib.util.find_spec("flashinfer"), torch_side.flashinfer_mla),
        "torch's SDPA, heads as rows": (True, functools.partial(torch_side.plain_mla, fused=True)),
        "two matmuls in torch": (True, functools.partial(torch_side.plain_mla, fused=False)),
    }


def _packed_calls(work: Workload) -> Calls:
    packages = {_FLASH_3: "flash-attn-3", f"{_FLASH} package": "flash-attn"}
    return {
        **{
            name: (is_installed(provider), functools.partial(torch_side.flash_varlen, provider=provider))
            for name, provider in packages.items()
        },
        f"torch's {_FLASH}, varlen": (True, torch_side.flash_varlen),
        "FlashInfer": (importlib.util.find_spec("flashinfer"), torch_side.flashinfer),
    }


def _plain_calls(work: Workload) -> Calls:
    same_lengths, one_token = len(set(work.lengths)) == 1, work.tokens == 1
    from_empty = work.tokens == work.lengths[0]
    version_3 = functools.partial(torch_side.flash_attn, provider="flash-attn-3")
    return {
        _FLASH_3: (is_installed("flash-attn-3"), version_3),
        f"{_FLASH_3}, reading only": (
            is_installed("flash-attn-3"),
            functools.partial(version_3, appends=False),
        ),
        f"{_FLASH} package": (is_installed("flash-attn"), torch_side.flash_attn),
        f"torch's {_FLASH}, dense": (same_lengths, torch_side.flash_dense),
        f"torch's {_FLASH}, varlen": (True, torch_side.flash_varlen),
        f"torch's {_FLASH}, varlen, group as rows": (
            one_token,
            functools.partial(torch_side.flash_varlen, as_rows=True),
        ),
        "cuDNN in torch": (same_lengths and (one_token or from_empty), torch_side.cudnn),
        "cuDNN in torch, group as rows": (
            same_lengths and not from_empty,
            functools.partial(torch_side.cudnn, as_rows=True),
        ),
        "cuDNN in jax.nn": (one_token and not same_lengths, jax_side.cudnn),
        "FlashInfer": (importlib.util.find_spec("flashinfer"), torch_side.flashinfer),
    }


def _against_peers(
    title: str, work: Workload, speedup: float = 1, *, share: float | None = None, plotted: bool = False
) -> Plan:
    """`speedup` is the bound against the fastest flash-attn 2 call, and `share` against the bandwidth.

    Against flash-attn 3 the bound is to be no slower.
    """

    def conclude(race: Race) -> None:
        version_3 = [name for name in race.seconds if _FLASH_3 in name]
        version_2 = [name for name in race.seconds if _FLASH in name and name not in version_3]
        for names, at_least in ((version_2, speedup), (version_3, 1)):
            if names:
                race.bounds.append(Bound(min(names, key=race.seconds.get), OURS, at_least=at_least))
        if share:
            race.bounds.append(Bound(MEMORY, OURS, at_least=share))
        race.live_tokens = work.lengths[0] if plotted else None

    return Plan(title, sized(work), {OURS: jax_side.ours}, peers(sized(work)), conclude)


def _against_the_fastest(title: str, work: Workload) -> Plan:
    """jax_kv runs with pages and without, and either way should be no slower than any peer."""
    ours = {OURS: jax_side.ours, f"{OURS}, {_PAGED}": functools.partial(jax_side.ours, **KINDS[_PAGED])}
    rivals = peers(sized(work))

    def conclude(race: Race) -> None:
        if timed := [name for name in rivals if name in race.seconds]:
            race.bounds += [Bound(min(timed, key=race.seconds.get), name, at_least=1) for name in ours]

    return Plan(title, sized(work), ours, rivals, conclude)


def _mla(heads: int) -> Plan:
    work = full(32, 4096, heads=heads, kv_heads=1, dim=576, latent=512)
    return _against_the_fastest(f"MLA at 576, {heads} heads, 32 rows of 4,096", work)


def _eight_rows(live: int, share: float | None = None) -> Plan:
    return _against_peers(f"Decode, 8 full rows of {live:,}", full(8, live), share=share, plotted=True)


def headline() -> list[Plan]:
    """The races of `--short`: long rows, short rows, ragged rows, several new tokens, and prefill."""
    return [
        _eight_rows(16_384, share=0.9),
        _eight_rows(1024),
        _against_peers("Decode, ragged, one row of 16,384 and 15 of 128", RAGGED, 1.5),
        _against_peers("Four new tokens, 8 rows of 8,192", full(8, 8192, tokens=4), 1.5),
        _against_peers("Prefill of 2,048 tokens", prefill(2048)),
    ]


def others() -> list[Plan]:
    kinds = {OURS: jax_side.ours} | {name: functools.partial(jax_side.ours, **k) for name, k in KINDS.items()}
    packed = dataclasses.replace(_MIXED, chunk=512)
    return [
        _mla(16),
        _mla(128),
        _against_peers("A draft of 16 tokens, 8 rows of 8,192", full(8, 8192, tokens=16), 1.5),
        _against_the_fastest("Packed step, a 512-token chunk and 63 decoding rows of 64 to 4,096", packed),
        _eight_rows(256),
        _eight_rows(4096),
        _against_peers("Decode, one row of 1,024", full(1, 1024)),
        _against_peers("Decode, one row of 16,384", full(1, 16_384)),
        _against_peers("Decode, 64 full rows of 1,024", full(64, 1024)),
        _against_peers("Decode, 128 full rows of 256", full(128, 256)),
        _against_peers("Decode, ragged, 64 rows of 64 to 4,096", _MIXED, 1.5),
        _against_peers("Decode, 2 rows, 2,048 live of 32,768", Workload((2048,) * 2, 32_768), 1.5),
        _against_peers("Two new tokens, MQA, 8 rows of 8,192", full(8, 8192, tokens=2, kv_heads=1), 1.5),
        _against_peers("Prefill of 8,192 tokens", prefill(8192)),
        Plan("Kinds of cache, decode, 8 rows of 8,192", sized(full(8, 8192)), kinds),
        Plan("Kinds of cache, prefill of 2,048 tokens", sized(prefill(2048)), kinds),
    ]
