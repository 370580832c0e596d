"""What the three designs share: all of a decoder except how attention reads and writes its cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ref.config import Config
from torch_ref.rotary import at_least_float32, rotate


class RMSNorm(nn.Module):
    """Gemma's checkpoints store the scale minus 1."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.offset = 1.0 if config.family == "gemma" else 0.0
        self.weight = nn.Parameter(torch.full((config.hidden_size,), 1.0 - self.offset))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(at_least_float32(x.dtype))
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (normed * (self.weight.to(wide.dtype) + self.offset)).to(x.dtype)


def make_norm(config: Config) -> nn.Module:
    return RMSNorm(config) if config.llama_like else nn.LayerNorm(config.hidden_size, config.norm_eps)


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        narrow, wide, gated = config.hidden_size, config.intermediate_size, config.llama_like
        self.gate = nn.Linear(narrow, wide, bias=False) if gated else None
        self.up = nn.Linear(narrow, wide, bias=not gated)
        self.down = nn.Linear(wide, narrow, bias=not gated)
        self.activation = {"llama": nn.SiLU(), "gpt_neox": nn.GELU()}.get(config.family, nn.GELU("tanh"))

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    """The four projections. Each design adds its own `forward`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        hidden, head_dim, bias = config.hidden_size, config.head_dim, not config.llama_like
        self.query = nn.Linear(hidden, config.num_heads * head_dim, bias)
        self.key = nn.Linear(hidden, config.num_kv_heads * head_dim, bias)
        self.value = nn.Linear(hidden, config.num_kv_heads * head_dim, bias)
        self.out = nn.Linear(config.num_heads * head_dim, hidden, bias)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rotated queries `[B, T, H, D]`, rotated keys `[B, T, K, D]`, and values of the same shape."""
        q, k, v = (f(x).unflatten(-1, (-1, self.config.head_dim)) for f in (self.query, self.key, self.value))
        return rotate(q, cos, sin), rotate(k, cos, sin), v

    def attend_masked(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        """PyTorch's attention under `visible`, `[T, S]` or `[B, T, S]`, then the output projection."""
        group = self.config.num_heads // self.config.num_kv_heads
        k, v = (x.repeat_interleave(group, dim=2).transpose(1, 2) for x in (k, v))
        heads = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, attn_mask=visible.unsqueeze(-3))
        return self.out(heads.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """One layer. GPT-NeoX feeds attention and the MLP the same input; the others chain them."""

    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__()
        self.parallel = config.family == "gpt_neox"
        self.attention_norm = make_norm(config)
        self.attention = attention
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, *context: object) -> Tensor:
        attended = x + self.attention(self.attention_norm(x), *context)
        return attended + self.mlp(self.mlp_norm(x if self.parallel else attended))


class Decoder(nn.Module):
    """The weights of a language model. Each design names its families and adds its own `forward`."""

    families: tuple[str, ...]

    def __init__(self, config: Config, make_attention: Callable[[Config], Attention]) -> None:
        super().__init__()
        if config.family not in self.families:
            raise ValueError(f"{type(self).__name__} builds {self.families}, not {config.family!r}.")
        self.config = config
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config, make_attention(config)) for _ in range(config.num_layers))
        self.norm = make_norm(config)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
