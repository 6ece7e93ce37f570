"""The sizes of published models, as configs to fill with random weights."""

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
}
