"""DeepSeek-V3's network and its MTP layer, small enough to train on a CPU, under the published tensor names."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Config:
    """The keys of config.json that the network reads. Every width is a multiple of 32, so it can be quantised."""

    vocab_size: int = 2048
    hidden_size: int = 192
    num_hidden_layers: int = 6
    max_position_embeddings: int = 1024
    rms_norm_eps: float = 1e-6
    num_attention_heads: int = 4
    q_lora_rank: int = 96
    kv_lora_rank: int = 64
    qk_nope_head_dim: int = 32
    qk_rope_head_dim: int = 32
    v_head_dim: int = 32
    rope_theta: float = 10000.0
    first_k_dense_replace: int = 1
    intermediate_size: int = 384
    moe_intermediate_size: int = 32
    n_routed_experts: int = 16
    num_experts_per_tok: int = 6
    n_group: int = 4
    topk_group: int = 3
    routed_scaling_factor: float = 2.5


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


class Norm(nn.Module):
    """RMS norm, in FP32 under autocast too."""

    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.epsilon = config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), self.weight.shape, self.weight, self.epsilon)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turns the pairs (2i, 2i + 1) of x [batch, tokens, heads, dims] by the complex turns [tokens, 1, dims / 2]."""
    pairs = torch.view_as_complex(x.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    """Multi-head latent attention, in its expanded form."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        heads, plain, rotary = config.num_attention_heads, config.qk_nope_head_dim, config.qk_rope_head_dim
        self.q_a_proj = linear(config.hidden_size, config.q_lora_rank)
        self.q_a_layernorm = Norm(config.q_lora_rank, config)
        self.q_b_proj = linear(config.q_lora_rank, heads * (plain + rotary))
        self.kv_a_proj_with_mqa = linear(config.hidden_size, config.kv_lora_rank + rotary)
        self.kv_a_layernorm = Norm(config.kv_lora_rank, config)
        self.kv_b_proj = linear(config.kv_lora_rank, heads * (plain + config.v_head_dim))
        self.o_proj = linear(heads * config.v_head_dim, config.hidden_size)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        config = self.config
        heads, plain, rotary = config.num_attention_heads, config.qk_nope_head_dim, config.qk_rope_head_dim
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).unflatten(-1, (heads, -1))
        query, query_rotary = query.split([plain, rotary], -1)
        latent, key_rotary = self.kv_a_proj_with_mqa(x).split([config.kv_lora_rank, rotary], -1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (heads, -1))
        key, value = expanded.split([plain, config.v_head_dim], -1)
        query = torch.cat([query, rotate(query_rotary, turns)], -1)
        key = torch.cat([key, rotate(key_rotary[:, :, None], turns).expand(-1, -1, heads, -1)], -1)
        # Flash attention wants values as wide as keys.
        value = functional.pad(value, (0, plain + rotary - config.v_head_dim))
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2)[..., : config.v_head_dim].flatten(-2))


class FeedForward(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(hidden, width)
        self.up_proj = linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def activate(self, x: Tensor) -> Tensor:
        return functional.silu(self.gate_proj(x)) * self.up_proj(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activate(x))


class Gate(nn.Module):
    """Grouped sigmoid routing. The bias only chooses, and training moves it to even out the experts' load."""

    BIAS_STEP = 1e-3
    e_score_correction_bias: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.weight = linear(config.hidden_size, config.n_routed_experts).weight
        self.register_buffer("e_score_correction_bias", torch.zeros(config.n_routed_experts))

    def forward(self, x: Tensor) -> Tensor:
        """Returns each expert's weight [batch, tokens, experts], which is zero unless it was chosen."""
        config = self.config
        with torch.autocast(x.device.type, enabled=False):
            scores = functional.linear(x, self.weight).sigmoid()
        with torch.no_grad():
            groups = (scores + self.e_score_correction_bias).unflatten(-1, (config.n_group, -1))
            strengths = (groups * highest(groups, 2)).sum(-1)
            allowed = groups.masked_fill(~highest(strengths, config.topk_group)[..., None], -math.inf)
            chosen = highest(allowed.flatten(-2), config.num_experts_per_tok)
            if self.training:
                load = chosen.float().mean((0, 1))
                self.e_score_correction_bias += self.BIAS_STEP * (load.mean() - load).sign()
        weights = scores * chosen
        return weights * (config.routed_scaling_factor / (weights.sum(-1, keepdim=True) + 1e-20))


def highest(x: Tensor, count: int) -> Tensor:
    """Marks the `count` highest of each row. On rows this short, comparing all pairs is far quicker than topk."""
    return (x[..., None, :] > x[..., None]).sum(-1) < count


class Mixture(nn.Module):
    """The routed experts lie side by side in one network and all run: at this size that beats sorting tokens."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = Gate(config)
        self.experts = FeedForward(config.hidden_size, config.n_routed_experts * config.moe_intermediate_size)
        self.shared_experts = FeedForward(config.hidden_size, config.moe_intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.gate(x)
        inner = self.experts.activate(x).unflatten(-1, (weights.shape[-1], -1))
        return self.experts.down_proj((inner * weights.to(inner.dtype)[..., None]).flatten(-2)) + self.shared_experts(x)


class Block(nn.Module):
    def __init__(self, config: Config, dense: bool, dropout: float) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.hidden_size, config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = Norm(config.hidden_size, config)
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size) if dense else Mixture(config)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), turns))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class DraftBlock(Block):
    """The MTP layer. It shares the main model's embedding and head."""

    def __init__(self, config: Config, dropout: float) -> None:
        super().__init__(config, False, dropout)
        self.enorm = Norm(config.hidden_size, config)
        self.hnorm = Norm(config.hidden_size, config)
        self.eh_proj = linear(2 * config.hidden_size, config.hidden_size)
        self.shared_head = nn.ModuleDict({"norm": Norm(config.hidden_size, config)})

    def draft(self, next_embeddings: Tensor, hidden: Tensor, turns: Tensor) -> Tensor:
        """`hidden` is the main model's, after its final norm."""
        x = self.eh_proj(torch.cat([self.enorm(next_embeddings), self.hnorm(hidden)], -1))
        return self.shared_head["norm"](self(x.float(), turns))


class Network(nn.Module):
    turns: Tensor

    def __init__(self, config: Config, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        nn.init.normal_(self.embed_tokens.weight, std=0.05)
        blocks = [Block(config, i < config.first_k_dense_replace, dropout) for i in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList([*blocks, DraftBlock(config, dropout)])
        self.norm = Norm(config.hidden_size, config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)
        frequencies = config.rope_theta ** -(torch.arange(0, config.qk_rope_head_dim, 2) / config.qk_rope_head_dim)
        angles = torch.arange(config.max_position_embeddings)[:, None, None] * frequencies
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), persistent=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For tokens [batch, n + 1], returns logits [batch, n, vocabulary] of tokens i + 1, and drafts of i + 2."""
        embeddings = self.embed_tokens(tokens)
        x = embeddings[:, :-1]
        turns = self.turns[: x.shape[1]]
        *blocks, last = self.layers
        for block in blocks:
            x = block(x, turns)
        x = self.norm(x)
        return self.lm_head(x), self.lm_head(last.draft(embeddings[:, 1:], x, turns))

    def published_tensors(self) -> dict[str, Tensor]:
        """Views of the weights as DeepSeek's checkpoints name them, with a tensor for each expert."""
        tensors = {}
        for key, tensor in self.state_dict().items():
            name = key if key.startswith("lm_head") else f"model.{key}"
            if ".experts." not in name:
                tensors[name] = tensor
                continue
            for expert, part in enumerate(tensor.chunk(self.config.n_routed_experts, int("down_proj" in name))):
                tensors[name.replace(".experts.", f".experts.{expert}.")] = part
        return tensors
