"""The sizes of published models, as configs to fill with random weights."""

from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


def llama(hidden: int, mlp: int, layers: int, **changes: Any) -> Config:
    return {
        "model_type": "llama",
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rope_theta": 500000.0,
    } | changes


SHAPES = {
    "SmolLM2-135M": llama(
        576,
        1536,
        30,
        vocab_size=49152,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "Llama-3.2-1B": llama(2048, 8192, 16, tie_word_embeddings=True),
    "Llama-3.1-8B": llama(4096, 14336, 32),
    "Qwen3-0.6B": llama(
        1024,
        3072,
        28,
        model_type="qwen3",
        vocab_size=151936,
        max_position_embeddings=40960,
        num_attention_heads=16,
        head_dim=128,
        rope_theta=1000000.0,
        tie_word_embeddings=True,
    ),
    "GPT-2": {
        "model_type": "gpt2",
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
    },
}


@dataclass(frozen=True)
class Sizes:
    """A config's sizes, under the same names for every family."""

    vocabulary: int
    context: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    is_gated: bool
    is_tied: bool

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def weights_before_attention(self) -> int:
        return self.hidden * (self.query_width + 2 * self.kv_width)

    @property
    def weights_after_attention(self) -> int:
        return self.hidden * (self.query_width + (3 if self.is_gated else 2) * self.mlp)

    @property
    def multiplied_weights(self) -> int:
        """Those of the layers and the head, which every step of generation reads."""
        layer = self.weights_before_attention + self.weights_after_attention
        return self.layers * layer + self.vocabulary * self.hidden


def sizes_of(config: Config) -> Sizes:
    is_gpt2 = config["model_type"] == "gpt2"
    hidden: int = config["n_embd" if is_gpt2 else "hidden_size"]
    heads: int = config["n_head" if is_gpt2 else "num_attention_heads"]
    return Sizes(
        vocabulary=config["vocab_size"],
        context=config["n_positions" if is_gpt2 else "max_position_embeddings"],
        hidden=hidden,
        mlp=config.get("intermediate_size", 4 * hidden),
        layers=config["n_layer" if is_gpt2 else "num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=config.get("head_dim", hidden // heads),
        is_gated=not is_gpt2,
        is_tied=config.get("tie_word_embeddings", is_gpt2),
    )
