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


def gemma4(hidden: int, mlp: int, layers: int, **changes: Any) -> Config:
    """Its ropes and the types of its layers are the class's defaults."""
    return {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "max_position_embeddings": 262144,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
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
    "Qwen3-30B-A3B": llama(
        2048,
        6144,
        48,
        model_type="qwen3_moe",
        vocab_size=151936,
        max_position_embeddings=40960,
        num_key_value_heads=4,
        head_dim=128,
        rope_theta=1000000.0,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        tie_word_embeddings=False,
    ),
    "Qwen3.5-0.8B": llama(
        1024,
        3584,
        24,
        model_type="qwen3_5_text",
        vocab_size=248320,
        max_position_embeddings=262144,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        rope_theta=10000000.0,
        partial_rotary_factor=0.25,
        full_attention_interval=4,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        tie_word_embeddings=True,
    ),
    "gpt-oss-20b": llama(
        2880,
        2880,
        24,
        model_type="gpt_oss",
        vocab_size=201088,
        num_attention_heads=64,
        head_dim=64,
        rope_theta=150000.0,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        sliding_window=128,
        num_experts=32,
        num_experts_per_tok=4,
        tie_word_embeddings=False,
        quantization_config={"quant_method": "mxfp4"},
    ),
    "gemma-4-E4B": gemma4(
        2560,
        10240,
        42,
        max_position_embeddings=131072,
        num_attention_heads=8,
        num_key_value_heads=2,
        attention_k_eq_v=False,
        sliding_window=512,
        num_kv_shared_layers=18,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262144,
    ),
    "gemma-4-12B": gemma4(
        3840, 15360, 48, model_type="gemma4_unified_text", num_global_key_value_heads=1
    ),
    "gemma-4-26B-A4B": gemma4(
        2816,
        2112,
        30,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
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


# Of Qwen3-30B-A3B's 48. With these, five rounds of comparison take about six minutes on two cores.
MIXTURE_LAYERS = 8

# Gemma 4 repeats five local layers and a global one.
GEMMA_GROUP = 6


def is_gemma4(config: Config) -> bool:
    return bool(config["model_type"].startswith("gemma4"))


def cut_to(name: str, layers: int) -> tuple[str, Config]:
    """A shape's name and config. A mixture of experts keeps at most that many layers. So does a
    Gemma 4, but in whole groups: at least one, and a second if later layers share keys."""
    config = SHAPES[name]
    whole = config["num_hidden_layers"] if "num_experts" in config or is_gemma4(config) else 0
    if layers >= whole:
        return name, config
    if is_gemma4(config):
        shared = config["num_kv_shared_layers"]
        groups = max(layers // GEMMA_GROUP, 2 if shared else 1)
        layers = groups * GEMMA_GROUP
        config = config | {"num_kv_shared_layers": round(groups * shared / whole) * GEMMA_GROUP}
    return f"{name}-{layers}-layers", config | {"num_hidden_layers": layers}


@dataclass(frozen=True)
class Recurrence:
    """Gated DeltaNet layers, of which every `interval`th gives way to gated attention."""

    interval: int
    key_heads: int
    value_heads: int
    head_size: int
    taps: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.head_size

    @property
    def convolved_width(self) -> int:
        return 2 * self.key_heads * self.head_size + self.value_width


@dataclass(frozen=True)
class Sizes:
    """A config's sizes, under the same names for every family."""

    vocabulary: int
    context: int
    hidden: int
    mlp: int  # In a mixture, that of one expert.
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    is_gated: bool
    is_tied: bool
    experts: int
    chosen_experts: int
    recurrence: Recurrence | None

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrence is not None and (layer + 1) % self.recurrence.interval != 0

    @property
    def attention_layers(self) -> int:
        return sum(not self.is_recurrent(layer) for layer in range(self.layers))

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def weights_before_attention(self) -> int:
        gate_width = self.query_width if self.recurrence else 0
        return self.hidden * (self.query_width + gate_width + 2 * self.kv_width)

    @property
    def _one_mlp_weights(self) -> int:
        return self.hidden * (3 if self.is_gated else 2) * self.mlp

    @property
    def _multiplied_mlp_weights(self) -> int:
        return max(self.chosen_experts, 1) * self._one_mlp_weights + self.experts * self.hidden

    @property
    def weights_after_attention(self) -> int:
        return self.hidden * self.query_width + self._multiplied_mlp_weights

    @property
    def layer_weights(self) -> int:
        """Those of all layers that a token is multiplied by."""
        layer = self.weights_before_attention + self.weights_after_attention
        total = self.attention_layers * layer
        if each := self.recurrence:
            width = each.convolved_width + 2 * (each.value_width + each.value_heads)
            layer = self.hidden * width + self._multiplied_mlp_weights
            total += (self.layers - self.attention_layers) * layer
        return total

    @property
    def multiplied_weights(self) -> int:
        """Those of the layers and the head, which every step of generation reads."""
        return self.layer_weights + self.vocabulary * self.hidden

    @property
    def idle_weights(self) -> int:
        """The rest of the matrices: an embedding of its own, and the experts not chosen."""
        embedding = 0 if self.is_tied else self.vocabulary * self.hidden
        idle_experts = self.layers * (self.experts - self.chosen_experts)
        return embedding + idle_experts * self._one_mlp_weights

    @property
    def state_values(self) -> int:
        """What the recurrent layers remember of a sequence."""
        if self.recurrence is None:
            return 0
        layers = self.layers - self.attention_layers
        return layers * self.recurrence.value_width * self.recurrence.head_size

    def prompt_products(self, length: int) -> float:
        """For each token. Past the last layer's keys and values, only the last needs computing."""
        attention = (self.attention_layers - 1) * self.query_width * length
        return self.layer_weights - self.weights_after_attention + attention

    def cached_values(self, depth: float) -> float:
        """The keys and values that a step reads, after that many tokens."""
        return depth * 2 * self.attention_layers * self.kv_width


@dataclass(frozen=True)
class Gemma4Sizes(Sizes):
    """Its layers differ. `kv_heads` and `head_size` are those of the local ones."""

    global_kv_heads: int
    global_head_size: int
    values_are_keys: bool
    window: int
    shared_layers: int
    input_width: int
    dense_mlp: int

    def is_local(self, layer: int) -> bool:
        return (layer + 1) % GEMMA_GROUP != 0

    def kv_heads_of(self, layer: int) -> int:
        return self.kv_heads if self.is_local(layer) else self.global_kv_heads

    def head_size_of(self, layer: int) -> int:
        return self.head_size if self.is_local(layer) else self.global_head_size

    def kv_matrices(self, layer: int) -> int:
        if layer >= self.layers - self.shared_layers:
            return 0
        return 1 if self.values_are_keys and not self.is_local(layer) else 2

    def _kv_weights(self, layer: int) -> int:
        heads = self.kv_matrices(layer) * self.kv_heads_of(layer)
        return self.hidden * heads * self.head_size_of(layer)

    def _weights_of(self, layer: int) -> int:
        rows = 2 * (self.heads * self.head_size_of(layer) + self.input_width) + 3 * self.dense_mlp
        routed = self._multiplied_mlp_weights if self.experts else 0
        return self.hidden * rows + self._kv_weights(layer) + routed

    @property
    def _input_weights(self) -> int:
        return self.hidden * self.layers * self.input_width

    @property
    def layer_weights(self) -> int:
        return self._input_weights + sum(map(self._weights_of, range(self.layers)))

    @property
    def idle_weights(self) -> int:
        return super().idle_weights + self.vocabulary * self.layers * self.input_width

    def _seen(self, layer: int, tokens: float) -> float:
        return min(tokens, self.window) if self.is_local(layer) else tokens

    def prompt_products(self, length: int) -> float:
        last = self.layers - self.shared_layers - 1
        total: float = self._input_weights + self._kv_weights(last)
        for layer in range(last):
            seen = self._seen(layer, length)
            attention = self.heads * self.head_size_of(layer) * seen * (2 - seen / length)
            total += self._weights_of(layer) + attention
        return total

    def cached_values(self, depth: float) -> float:
        return sum(
            2 * self._seen(layer, depth) * self.kv_heads_of(layer) * self.head_size_of(layer)
            for layer in range(self.layers)
        )


def recurrence_of(config: Config) -> Recurrence | None:
    if "full_attention_interval" not in config:
        return None
    return Recurrence(
        interval=config["full_attention_interval"],
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        head_size=config["linear_key_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )


def sizes_of(config: Config) -> Sizes:
    is_gpt2 = config["model_type"] == "gpt2"
    hidden: int = config["n_embd" if is_gpt2 else "hidden_size"]
    heads: int = config["n_head" if is_gpt2 else "num_attention_heads"]
    sizes = Sizes(
        vocabulary=config["vocab_size"],
        context=config["n_positions" if is_gpt2 else "max_position_embeddings"],
        hidden=hidden,
        mlp=config.get("moe_intermediate_size") or config.get("intermediate_size", 4 * hidden),
        layers=config["n_layer" if is_gpt2 else "num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=config.get("head_dim", hidden // heads),
        is_gated=not is_gpt2,
        is_tied=config.get("tie_word_embeddings", is_gpt2),
        experts=config.get("num_experts", 0),
        chosen_experts=config.get("top_k_experts") or config.get("num_experts_per_tok", 0),
        recurrence=recurrence_of(config),
    )
    if not is_gemma4(config):
        return sizes
    return Gemma4Sizes(
        **vars(sizes),
        global_kv_heads=config.get("num_global_key_value_heads", sizes.kv_heads),
        global_head_size=config["global_head_dim"],
        values_are_keys=config["attention_k_eq_v"],
        window=config["sliding_window"],
        shared_layers=config["num_kv_shared_layers"],
        input_width=config["hidden_size_per_layer_input"],
        dense_mlp=config["intermediate_size"],
    )
