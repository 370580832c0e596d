"""The sampler's races on a GPU. A chain's steps share their logits, as a real step finds them in the L2."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

import jax_kv
from benchmarks.draw import Draw
from benchmarks.gpu import jax_side, torch_side
from benchmarks.gpu.chain import Contestant, on_card
from benchmarks.gpu.runner import Plan
from benchmarks.race import OURS, Bound, Race
from benchmarks.sampling import TRANSFORMERS, with_transformers

SHORTLIST, FLASHINFER = "torch.topk, torch.multinomial", "FlashInfer"


def _count_steps() -> int:
    return 4 if on_card() else 2


def _ours(work: Draw) -> Contestant:
    def step(_: Array, logits: Array, key: Array) -> tuple[Array, Array]:
        return jax_kv.sample(logits, key, **work.settings), key

    keys = jax_side.States(np.int32(0), jax.random.PRNGKey)
    check = functools.partial(work.check, OURS)
    return jax_side.contestant(step, np.zeros(work.rows, np.int32), work.logits, keys, _count_steps(), check)


def _with_a_shortlist(work: Draw, logits: Tensor) -> Tensor:
    """The quickest way in plain PyTorch with a `top_k`: all that follows it works on the few best."""
    values, ids = logits.topk(work.top_k)
    shares = (values / work.temperature).softmax(-1)
    shares = shares * (shares.cumsum(-1) - shares < work.top_p)
    return ids.gather(-1, torch.multinomial(shares, 1))[:, 0]


def _with_flashinfer(work: Draw, logits: Tensor) -> Tensor:
    from flashinfer import sampling

    scaled = logits / work.temperature
    stream = {"seed": 0, "offset": 0}  # Or it would read and set torch's generator during the capture.
    if work.top_k:
        return sampling.top_k_top_p_sampling_from_logits(scaled, work.top_k, work.top_p, **stream)
    return sampling.top_p_sampling_from_probs(scaled.softmax(-1), work.top_p, **stream)


def _in_torch(name: str, sample: Callable[[Draw, Tensor], Tensor], work: Draw) -> Contestant:
    logits = torch_side.tensor(work.logits)

    def check(tokens: Tensor) -> None:
        work.check(name, tokens.cpu().numpy())

    check(first := sample(work, logits))  # This also loads kernels, which a capture cannot do.
    return Contestant(
        lambda: torch_side.chain([lambda _: sample(work, logits)] * _count_steps(), first, check)
    )


def _plan(work: Draw) -> Plan[Draw]:
    samplers = {
        TRANSFORMERS: (True, with_transformers),
        SHORTLIST: (work.top_k, _with_a_shortlist),
        FLASHINFER: (importlib.util.find_spec("flashinfer"), _with_flashinfer),
    }
    peers = {
        name: functools.partial(_in_torch, name, call) for name, (suits, call) in samplers.items() if suits
    }

    def conclude(race: Race) -> None:
        race.bounds += [Bound(name, OURS, at_least=1) for name in peers]

    sized = work if on_card() else dataclasses.replace(work, vocab=1000)
    return Plan(work.title, sized, {OURS: _ours}, peers, conclude, attention_only=False)


def plans() -> list[Plan[Draw]]:
    return [_plan(Draw(rows, top_k, top_p=0.9)) for rows in (1, 8) for top_k in (50, None)]
