"""The providers. Their GPU calls are exercised as far as a CPU allows."""

import inspect
import sys
import types

import pytest
import torch
import torch.nn.functional as F

import jax_kv
from parity_tests import conftest
from parity_tests.harness import devices, flash_attn_3, varlen
from parity_tests.harness.devices import Random, device
from parity_tests.harness.flash import FlashCase, make_arguments, run_torch
from parity_tests.harness.judge import flash_rule
from parity_tests.harness.layers import LayerCase, TorchLayer
from parity_tests.harness.script import Script
from torch_ref import ProviderLacksError, best_provider, get_provider, providers
from torch_ref.providers import aten
from torch_ref.providers.aten import TorchKernels
from torch_ref.providers.hopper import FlashAttn3
from torch_ref.providers.maths import Maths
from torch_ref.providers.package import FlashAttn

# flash-attn 2.8's required parameters, then its optional ones with their defaults.
SCORING = {"softmax_scale": None, "causal": False, "window_size": (-1, -1), "softcap": 0.0}
PARAMETERS = {
    "flash_attn_varlen_func": (
        ["q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"],
        {"dropout_p": 0.0, **SCORING, "alibi_slopes": None}
        | {"deterministic": False, "return_attn_probs": False, "block_table": None},
    ),
    "flash_attn_with_kvcache": (
        ["q", "k_cache", "v_cache"],
        dict.fromkeys(["k", "v", "rotary_cos", "rotary_sin", "cache_seqlens", "cache_batch_idx"])
        | {"cache_leftpad": None, "block_table": None, **SCORING, "rotary_interleaved": True}
        | {"alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False},
    ),
}


def flash_signature(name):
    required, optional = PARAMETERS[name]
    defaults = dict.fromkeys(required, inspect.Parameter.empty) | optional
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(n, kind, default=d) for n, d in defaults.items()])


def positional(signature):
    return [(p.name, p.default) for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]


@pytest.mark.parametrize("name", PARAMETERS)
def test_providers_have_flash_attns_signatures(monkeypatch, provider, name):
    """Where flash-attn is the run's provider, this checks `PARAMETERS` against the package itself."""
    flash_attn_3.install(monkeypatch)
    for each in (Maths(), TorchKernels(), FlashAttn3(), provider):
        assert positional(inspect.signature(getattr(each, name))) == positional(flash_signature(name))


@pytest.mark.parametrize("name", PARAMETERS)
def test_jax_kv_has_flash_attns_signatures(name):
    assert positional(inspect.signature(getattr(jax_kv, name))) == positional(flash_signature(name))


@pytest.fixture
def package_calls(monkeypatch):
    """Stands in for the package: binds each call to its signature, and checks what its C++ checks."""
    calls, package = [], types.ModuleType("flash_attn")
    package.__version__ = "2.8"

    def stand_in(name):
        def function(*args, **kwargs):
            given = flash_signature(name).bind(*args, **kwargs).arguments
            for argument, x in given.items():
                if isinstance(x, torch.Tensor):
                    wanted = given["q"].dtype if x.is_floating_point() else torch.int32
                    assert x.dtype == (torch.float32 if argument == "alibi_slopes" else wanted), argument
                    assert x.stride(-1) == 1, argument
            calls.append(name)
            return getattr(Maths(), name)(**given)

        function.__signature__ = flash_signature(name)
        return function

    for name in PARAMETERS:
        setattr(package, name, stand_in(name))
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    return calls


def play_layer(provider, dtype=torch.float16):
    case, script = LayerCase(dtype=torch.float16, window=24), Script.ragged(steps=2)
    x = Random(0).normal(*script.mask.shape, case.config.hidden_size, dtype=case.dtype)
    return script.play(TorchLayer(case, script.longest, provider, dtype), x)


def test_the_padded_design_calls_the_package_as_it_expects(package_calls):
    torch.testing.assert_close(play_layer(FlashAttn()), play_layer(Maths()))
    assert package_calls == ["flash_attn_varlen_func"] + ["flash_attn_with_kvcache"] * 4


@pytest.mark.parametrize("layout", ["batch_idx+leftpad", 256])
def test_the_suite_calls_the_package_as_it_expects(package_calls, layout):
    case = FlashCase(layout=layout, rotary=(0.5, "halves"), alibi="heads", softcap=2.0, causal=False)
    arguments = make_arguments(case)
    torch.testing.assert_close(*(run_torch(arguments, p, case.dtype) for p in (FlashAttn(), Maths())))
    assert package_calls == ["flash_attn_with_kvcache"]


@pytest.mark.parametrize("page_size", [None, 256])
def test_the_varlen_grid_calls_the_package_as_it_expects(package_calls, page_size):
    case = varlen.VarlenCase(size=(9, 20), page_size=page_size, alibi="rows", softcap=2.0)
    inputs = varlen.make_arguments(case)
    torch.testing.assert_close(*(varlen.run_torch(*inputs, p, case.dtype) for p in (FlashAttn(), Maths())))
    assert package_calls == ["flash_attn_varlen_func"]


@pytest.mark.parametrize(
    ("make", "case", "feature"),
    [
        (FlashAttn, FlashCase(dtype=torch.float32), "float32"),
        (FlashAttn, FlashCase(layout=16), "pages that are no multiple of 256"),
        (TorchKernels, FlashCase(dtype=torch.float32), "float32"),
        (TorchKernels, FlashCase(head_dim=264), "head_dim above 256"),
        (TorchKernels, FlashCase(alibi="heads"), "ALiBi"),
        (TorchKernels, FlashCase(softcap=2.0), "softcap"),
        (TorchKernels, FlashCase(layout=256), "block_table"),
    ],
)
def test_a_provider_names_what_it_lacks_and_writes_nothing(package_calls, make, case, feature):
    arguments = make_arguments(case)
    before = arguments["k_cache"].clone()
    with pytest.raises(ProviderLacksError, match=f"The {make.name} provider lacks {feature}"):
        make().flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["k_cache"], before)
    assert not package_calls


def test_a_named_provider_is_never_replaced(monkeypatch):
    for name in ("flash-attn-3", "flash-attn", "torch"):
        with pytest.raises(ProviderLacksError, match="needs an NVIDIA GPU"):
            get_provider(name, "cpu")
    with pytest.raises(ValueError, match="must be one of"):
        get_provider("flash", "cpu")
    assert best_provider("cpu").name == "maths"

    monkeypatch.setattr(providers, "_generation", lambda device: 8)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(ProviderLacksError, match="Install torch, then flash-attn"):
        get_provider("flash-attn", "cuda")
    monkeypatch.setattr(providers, "find_spec", lambda name: None)
    assert best_provider("cuda").name == "torch"
    monkeypatch.setattr(providers, "find_spec", lambda name: "found, but it does not import")
    with pytest.raises(ProviderLacksError, match="lacks its package"):
        best_provider("cuda")

    monkeypatch.setattr(providers, "_generation", lambda device: 9)
    monkeypatch.setitem(sys.modules, "flash_attn_3.flash_attn_interface", None)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    with pytest.raises(ProviderLacksError, match="flash-attn-3 provider lacks its package"):
        best_provider("cuda")


@pytest.mark.parametrize(
    ("generation", "installed", "chosen"),
    [
        (9, ["flash_attn_3", "flash_attn_2_cuda"], "flash-attn-3"),
        (9, ["flash_attn_2_cuda"], "flash-attn"),
        (8, ["flash_attn_3", "flash_attn_2_cuda"], "flash-attn"),
        (10, ["flash_attn_3"], "torch"),
        (7, ["flash_attn_3", "flash_attn_2_cuda"], "maths"),
    ],
)
def test_each_card_gets_the_package_that_it_runs(package_calls, monkeypatch, generation, installed, chosen):
    flash_attn_3.install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(providers, "find_spec", lambda name: name if name in installed else None)
    monkeypatch.setattr(devices, "device", lambda: "cuda")
    assert best_provider("cuda").name == chosen

    required = types.SimpleNamespace(getoption={"require_flash_attn": True}.get)
    if chosen.startswith("flash-attn"):
        assert conftest.chosen_provider(required).name == chosen
    else:
        with pytest.raises(pytest.UsageError, match=f"the provider would be {chosen}"):
            conftest.chosen_provider(required)


KERNEL_CASES = [
    FlashCase(size=(1, 128), kv_heads=1, lengths="int"),
    FlashCase(head_dim=59, layout="batch_idx+leftpad", rotary=(0.5, "halves"), window=(37, 5)),
    FlashCase(append="none", lengths="none", causal=False, window=(20, 1), scale=0.2),
]


@pytest.mark.parametrize("case", KERNEL_CASES)
def test_pytorchs_kernel_accepts_the_call_on_meta_tensors(case):
    """Meta tensors hold no data, so this also shows that the provider never waits for the device."""
    arguments = make_arguments(case)
    meta = {name: x.to("meta") if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    got = TorchKernels().flash_attn_with_kvcache(**meta)
    expected = Maths().flash_attn_with_kvcache(**arguments)
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in expected]


def test_pytorchs_kernel_accepts_packed_rows_and_their_gradients_on_meta_tensors():
    q, k = (torch.empty(9, n, 59, dtype=torch.float16, device="meta", requires_grad=True) for n in (6, 2))
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    out = TorchKernels().flash_attn_varlen_func(q, k, k, offsets, offsets, 5, 5, causal=True)
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert [x.shape for x in torch.autograd.grad(out, (q, k), out)] == [q.shape, k.shape]


def kernel_by_sdpa(q, k, v, q_offsets, k_offsets, max_q, max_k, *, is_causal, scale, seqused_k, **rest):
    """What PyTorch's kernel computes, by other means than the maths provider's."""
    assert q.shape[-1] % 8 == 0
    assert {x.dtype for x in (q_offsets, k_offsets, seqused_k) if x is not None} == {torch.int32}
    left, right = (
        max_k if side is None else side for side in (rest[f"window_size_{s}"] for s in ("left", "right"))
    )
    counts = k_offsets.diff() if seqused_k is None else seqused_k
    outs, lses = [], []
    for row, count in enumerate(counts.tolist()):
        queries = q[q_offsets[row] : q_offsets[row + 1]].transpose(0, 1).float()
        keys, values = (
            x[k_offsets[row] :][:count]
            .repeat_interleave(len(queries) // x.shape[1], 1)
            .transpose(0, 1)
            .float()
            for x in (k, v)
        )
        assert queries.shape[1] <= max_q
        diagonal = count - queries.shape[1]
        visible = torch.ones(queries.shape[1], count, dtype=torch.bool, device=device())
        visible = visible.tril(diagonal + (0 if is_causal else right)).triu(diagonal - left)
        outs.append(F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale))
        lses.append((queries @ keys.mT * scale).masked_fill(~visible, -torch.inf).logsumexp(-1))
    return torch.cat(outs, 1).transpose(0, 1).to(q.dtype), torch.cat(lses, 1)


@pytest.mark.parametrize("case", [*KERNEL_CASES, "padded design", "varlen"])
def test_pytorchs_kernel_is_given_the_right_rows(monkeypatch, case):
    monkeypatch.setattr(aten, "flash_forward", kernel_by_sdpa)

    def run(provider, dtype):
        if case == "padded design":
            return play_layer(provider, dtype or torch.float16)
        if case == "varlen":
            inputs = varlen.make_arguments(varlen.VarlenCase(size=(9, 40), head_dim=59, window=(3, 2)))
            return varlen.run_torch(*inputs, provider, dtype or torch.bfloat16)
        return run_torch(make_arguments(case), provider, dtype or case.dtype)

    got, reference, plain = run(TorchKernels(), None), run(Maths(), torch.float64), run(Maths(), None)
    for name, result in got.items():
        assert flash_rule()(result, reference[name], plain[name]) <= 1, name


def ramp(queries, **arguments):
    """With `q = 0` and `V[j] = j`, an output is the mean of the slots that its query sees."""
    values = torch.arange(8, dtype=torch.float64).view(1, 8, 1, 1)
    arguments = {n: torch.tensor([x]) if n == "cache_leftpad" else x for n, x in arguments.items()}
    q = values.new_zeros(1, queries, 1, 1)
    out, lse = Maths().flash_attn_with_kvcache(q, values, values, return_softmax_lse=True, **arguments)
    return out.flatten().tolist(), lse.exp().flatten().tolist()


@pytest.mark.parametrize(
    ("arguments", "means", "seen"),
    [
        ({}, [3.5, 3.5], [8, 8]),
        ({"cache_seqlens": 5, "causal": True}, [1.5, 2], [4, 5]),
        ({"cache_seqlens": 1, "causal": True}, [0, 0], [0, 1]),
        ({"cache_seqlens": 5, "cache_leftpad": 2}, [3, 3], [3, 3]),
        ({"cache_seqlens": 6, "window_size": (2, 1)}, [3.5, 4], [4, 3]),
        ({"cache_seqlens": 6, "window_size": (2, 1), "causal": True}, [3, 4], [3, 3]),
        ({"cache_seqlens": 2, "alibi_slopes": torch.tensor([3.0]).log()}, [0.25, 0.75], [4 / 3, 4 / 3]),
    ],
)
def test_the_maths_provider_on_cases_worked_out_on_paper(arguments, means, seen):
    assert ramp(2, **arguments) == (pytest.approx(means), pytest.approx(seen))


@pytest.mark.parametrize(("interleaved", "stored"), [(True, [0, 1, 0, 0]), (False, [0, 0, 1, 0])])
def test_the_maths_provider_rotates_a_key_by_its_slot_and_writes_it_to_its_page(interleaved, stored):
    key, pool = torch.tensor([1.0, 0, 0, 0]).view(1, 1, 1, 4), torch.zeros(3, 2, 1, 4)
    quarter_turn_at_3 = torch.zeros(4, 2).index_fill(0, torch.tensor(3), 1)
    Maths().flash_attn_with_kvcache(
        key, pool, pool.clone(), key, key, 1 - quarter_turn_at_3, quarter_turn_at_3,
        cache_seqlens=3, block_table=torch.tensor([[2, 0]]), rotary_interleaved=interleaved,
    )  # fmt: skip
    assert pool[0, 1, 0].tolist() == stored
    assert pool.abs().sum() == 1


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (FlashCase(), {"v": None}, "both or neither"),
        (FlashCase(), {"cache_seqlens": None}, "k needs cache_seqlens"),
        (FlashCase(append="none", rotary=(1.0, "pairs")), {}, "rotary_cos needs k"),
        (FlashCase(layout=16), {"cache_leftpad": torch.zeros(3)}, "block_table excludes"),
        (FlashCase(append="none"), {"cache_seqlens": 129}, "0 to 128 keys"),
    ],
)
def test_calls_outside_the_contract_are_refused(case, changes, message):
    with pytest.raises(ValueError, match=message):
        Maths().flash_attn_with_kvcache(**make_arguments(case) | changes)
