"""One call of `flash_attn_with_kvcache`, in both frameworks."""

import functools
import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import torch
from torch import Tensor

import jax_kv
from parity_tests.harness.devices import Random, all_to_jax, device, to_jax, to_torch
from parity_tests.harness.function import KVCACHE, Function
from parity_tests.harness.grid import label
from parity_tests.harness.judge import Judge, Results, exactly, rounded_once
from tests.internals import CpuBackend
from torch_ref import Provider

BATCH, HEADS = 3, 6


@dataclass(frozen=True)
class FlashCase:
    """`size` is (queries, slots). `longest` caps a row's live tokens, which keeps the interpreter quick."""

    size: tuple[int, int] = (3, 128)
    head_dim: int = 64
    kv_heads: int = 3
    dtype: torch.dtype = torch.bfloat16
    lengths: Literal["rows", "int", "none"] = "rows"
    append: Literal["none", "same", "fewer", "more"] = "same"
    rotary: tuple[float, Literal["pairs", "halves"]] | None = None
    layout: Literal["plain", "leftpad", "batch_idx", "batch_idx+leftpad"] | int = "plain"  # or a page size
    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    alibi: Literal["heads", "rows"] | None = None
    softcap: float = 0.0
    scale: float | None = None
    num_splits: int = 0
    lse: bool = True
    longest: int | None = None

    @property
    def new_tokens(self) -> int:
        queries = self.size[0]
        return {"none": 0, "same": queries, "fewer": (queries + 1) // 2, "more": queries + 2}[self.append]

    def without(self, options: Collection[str]) -> "FlashCase":
        """The nearest case that leaves these options at flash-attn's defaults."""
        no_append = {"append": "none", "rotary": None}
        parts = str(self.layout).split("+")
        kept = [part for part in parts if f"cache_{part}" not in options]
        layout = self.layout if kept == parts else "+".join(kept) or "plain"
        changes = {
            "rotary_interleaved": {"rotary": self.rotary and (self.rotary[0], "pairs")},
            "rotary_cos": {"rotary": None},
            "rotary_sin": {"rotary": None},
            "k": no_append,
            "v": no_append,
            "cache_seqlens": no_append | {"lengths": "none"},
            "block_table": {"layout": "plain" if isinstance(layout, int) else layout},
            "softmax_scale": {"scale": None},
            "causal": {"causal": False},
            "window_size": {"window": (-1, -1)},
            "softcap": {"softcap": 0.0},
            "alibi_slopes": {"alibi": None},
            "num_splits": {"num_splits": 0},
            "return_softmax_lse": {"lse": False},
        }
        case = replace(self, layout=layout)
        for option, change in changes.items():
            if option in options:
                case = replace(case, **change)
        return case


def _integers(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device())


def make_arguments(case: FlashCase) -> dict[str, Any]:
    """Row 0 fills its slots, row 1 has a random length, and row 2 starts empty."""
    py_rng = random.Random(label(case))
    rng = Random(py_rng.getrandbits(32))
    normal = functools.partial(rng.normal, dtype=case.dtype)
    (queries, slots), token = case.size, (case.kv_heads, case.head_dim)
    arguments: dict[str, Any] = {
        "softmax_scale": case.scale,
        "causal": case.causal,
        "window_size": case.window,
        "softcap": case.softcap,
        "num_splits": case.num_splits,
        "return_softmax_lse": case.lse,
    }

    cache_shape = (BATCH, slots)
    if isinstance(case.layout, int):
        pages = -(-slots // case.layout)
        cache_shape, slots = (BATCH * pages + 2, case.layout), pages * case.layout
        arguments["block_table"] = rng.permutation(cache_shape[0])[:-2].view(BATCH, pages)
    elif "batch_idx" in case.layout:
        cache_shape = (BATCH + 2, slots)
        arguments["cache_batch_idx"] = rng.permutation(cache_shape[0])[:BATCH]
    arguments |= {"k_cache": normal(*cache_shape, *token), "v_cache": normal(*cache_shape, *token)}
    arguments["q"] = normal(BATCH, queries, HEADS, case.head_dim)

    room = min(slots, case.longest or slots) - case.new_tokens
    lengths = {
        "rows": [room, py_rng.randint(0, room), 0],
        "int": [room // 2] * BATCH,
        "none": [slots] * BATCH,
    }
    if case.lengths != "none":
        arguments["cache_seqlens"] = room // 2 if case.lengths == "int" else _integers(lengths["rows"])
    if "leftpad" in str(case.layout):
        arguments["cache_leftpad"] = _integers(
            [py_rng.randint(n // 4, n // 2) for n in lengths[case.lengths]]
        )

    if case.new_tokens:
        arguments |= {name: normal(BATCH, case.new_tokens, *token) for name in "kv"}
    if case.rotary:
        fraction, pairing = case.rotary
        angles = 2 * torch.pi * rng.uniform(slots + queries, int(fraction * case.head_dim) // 16 * 8)
        arguments |= {"rotary_cos": angles.cos().to(case.dtype), "rotary_sin": angles.sin().to(case.dtype)}
        arguments["rotary_interleaved"] = pairing == "pairs"
    if case.alibi:
        slopes = 0.3 * rng.uniform(BATCH, HEADS)
        arguments["alibi_slopes"] = slopes if case.alibi == "rows" else slopes[0]
    return arguments


def _results(out: Tensor, keys: Tensor, values: Tensor, lse: Tensor | None = None) -> Results:
    """Each row is judged alone, or a short row's large outputs would hide a long row's errors."""
    results = {f"out[{row}]": out[row] for row in range(BATCH)} | {"keys": keys, "values": values}
    return results if lse is None else results | {"lse": lse}


def run_torch(arguments: dict[str, Any], provider: Provider, dtype: torch.dtype) -> Results:
    cast = {
        name: x.to(dtype, copy=True)
        for name, x in arguments.items()
        if isinstance(x, Tensor) and x.is_floating_point() and name != "alibi_slopes"
    }
    result = provider.flash_attn_with_kvcache(**arguments | cast)
    out, lse = result if arguments["return_softmax_lse"] else (result, None)
    if lse is not None and provider.name != "maths":
        # flash-attn 2 gives +inf where no key is visible, and shifts the value under causal ALiBi.
        shifted = "alibi_slopes" in arguments and (arguments["causal"] or arguments["window_size"] == (-1, 0))
        lse = None if shifted else lse.masked_fill(lse == torch.inf, -torch.inf)
    return _results(out, cast["k_cache"], cast["v_cache"], lse)


def run_jax(arguments: dict[str, Any], implementation: str | CpuBackend) -> Results:
    arrays = {name: to_jax(x) for name, x in arguments.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in arguments.items() if name not in arrays}
    call = functools.partial(jax_kv.flash_attn_with_kvcache, **options, implementation=implementation)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(caches: dict[str, jax.Array], others: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
        return call(**caches, **others)

    return _results(*map(to_torch, step({name: arrays.pop(name) for name in ("k_cache", "v_cache")}, arrays)))


def run_function(arguments: dict[str, Any], function: Function) -> Results:
    """A call that appends nothing may return what flash-attn's does, without the caches."""
    arguments = all_to_jax(arguments)
    q = arguments["q"]
    expected = {"out": q, "k_cache": arguments["k_cache"], "v_cache": arguments["v_cache"]}
    if arguments["return_softmax_lse"]:
        expected["lse"] = jax.ShapeDtypeStruct((BATCH, HEADS, q.shape[1]), "float32")
    with function.naming_errors():
        result = jax.block_until_ready(function(arguments))
        unchanged = {}
        if "k" not in arguments and not (isinstance(result, tuple | list) and len(result) > 2):
            unchanged = {name: expected.pop(name) for name in ("k_cache", "v_cache")}
        arrays = unchanged | dict(zip(expected, function.check_result(result, expected), strict=True))
        got = {name: to_torch(x) for name, x in arrays.items()}
    if "lse" in got:  # Where no key is visible, version 2's +inf is as right as version 3's -inf.
        got["lse"] = got["lse"].masked_fill(got["lse"] == torch.inf, -torch.inf)
    return _results(got["out"], got["k_cache"], got["v_cache"], got.get("lse"))


def check_flash(judge: Judge, case: FlashCase, implementation: str | CpuBackend | Function) -> None:
    arguments = make_arguments(case)
    run = run_function if isinstance(implementation, Function) else run_jax
    judge.compare(
        KVCACHE,
        implementation,
        case.dtype,
        functools.partial(run, arguments, implementation),
        functools.partial(run_torch, arguments),
        rules={"keys": rounded_once if case.rotary else exactly, "values": exactly},
        factor=5 if case.alibi else 3,
    )
