#include "model/families/family.h"

#include <gmock/gmock.h>

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "support/input_error.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::ElementsAre;

ModelSpec read(std::string_view family, std::string_view members) {
  const TempDir folder;
  folder.write("config.json", fmt::format(R"({{"model_type": "{}"{}{}}})", family,
                                          members.empty() ? "" : ", ", members));
  return read_model_spec(folder.path());
}

int64_t count_parameters(const ModelSpec& spec) {
  int64_t count = 0;
  for (const Parameter& parameter : spec.parameters) {
    count += parameter.rows * parameter.columns;
  }
  return count;
}

const AttentionSpec& attention(const LayerSpec& layer) {
  return std::get<AttentionSpec>(layer.mixer);
}

std::vector<int64_t> windows(std::string_view family, const std::string& members) {
  std::vector<int64_t> values;
  for (const LayerSpec& layer : read(family, R"("num_hidden_layers": 3, )" + members).layers) {
    values.push_back(attention(layer).window);
  }
  return values;
}

std::vector<float> frequencies(std::string_view members) {
  return read("llama", members).ropes.at(0).frequencies;
}

TEST(Family, TheDefaultsGiveThePublishedModelsSizes) {
  EXPECT_EQ(count_parameters(read("gpt2", "")), 124'439'808);
  EXPECT_EQ(count_parameters(read("llama", "")), 6'738'415'616);
  EXPECT_EQ(count_parameters(read("mistral", "")), 7'241'732'096);
}

TEST(Family, HeadDimNeedNotFollowFromTheHiddenSize) {
  const ModelSpec spec =
      read("llama", R"("hidden_size": 48, "num_attention_heads": 4, "head_dim": 32)");
  EXPECT_EQ(spec.parameters[attention(spec.layers[0]).query.weight].rows, 128);
  EXPECT_EQ(spec.parameters[attention(spec.layers[0]).output.weight].columns, 128);
}

TEST(Family, NullDiffersFromAbsentWhereItDoesInTransformers) {
  EXPECT_EQ(attention(read("mistral", "").layers[0]).kv_heads, 8);
  EXPECT_EQ(attention(read("mistral", R"("num_key_value_heads": null)").layers[0]).kv_heads, 32);
  EXPECT_THAT(windows("mistral", R"("head_dim": null)"), ElementsAre(4096, 4096, 4096));
  EXPECT_THAT(windows("mistral", R"("sliding_window": null)"), ElementsAre(0, 0, 0));
}

TEST(Family, QwenSlidesOnlyWhereAndWhenAsked) {
  const std::string later = R"("sliding_window": 9, "max_window_layers": 1)";
  const std::string on = later + R"(, "use_sliding_window": true)";
  EXPECT_THAT(windows("qwen2", later), ElementsAre(0, 0, 0));
  EXPECT_THAT(windows("qwen2", on), ElementsAre(0, 9, 9));
  const std::string types =
      R"(, "layer_types": ["sliding_attention", "full_attention", "full_attention"])";
  EXPECT_THAT(windows("qwen3", on + types), ElementsAre(9, 0, 0));
}

TEST(Family, GemmaHasAGlobalLayerAtTheEndOfEachPattern) {
  EXPECT_THAT(windows("gemma3_text", R"("_sliding_window_pattern": 6)"),
              ElementsAre(4096, 4096, 4096));
  EXPECT_THAT(windows("gemma3_text", R"("sliding_window": 9, "sliding_window_pattern": 2)"),
              ElementsAre(9, 0, 9));
}

TEST(Family, GemmaPadsWithTheFirstIdUnlessToldOtherwise) {
  EXPECT_EQ(read("gemma3_text", "").padding_id, 0);
  EXPECT_EQ(read("gemma3_text", R"("pad_token_id": 5)").padding_id, 5);
  EXPECT_EQ(read("gemma3_text", R"("pad_token_id": null)").padding_id, std::nullopt);
}

TEST(Family, OldAndNewKeysMeanTheSame) {
  EXPECT_EQ(read("llama", R"("torch_dtype": "bfloat16")").stored_dtype, DType::bf16);
  EXPECT_EQ(read("llama", R"("torch_dtype": "float32", "dtype": "float16")").stored_dtype,
            DType::f16);
  EXPECT_EQ(read("gpt2", R"("num_hidden_layers": 3)").layers.size(), 3U);

  const auto old_keys =
      frequencies(R"("rope_theta": 256, "rope_scaling": {"type": "linear", "factor": 2})");
  EXPECT_EQ(old_keys.at(0), 0.5);
  EXPECT_EQ(old_keys.at(8), 0.25);
  EXPECT_EQ(
      frequencies(R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 256})"),
      old_keys);
}

TEST(Family, Llama3ScalingSlowsOnlyTheLongWaves) {
  const std::vector<float> plain = frequencies("");
  const std::vector<float> scaled = frequencies(R"("rope_scaling": {
    "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4})");
  EXPECT_EQ(scaled.front(), plain.front());
  EXPECT_EQ(scaled.back(), plain.back() / 8);
  EXPECT_TRUE(std::is_sorted(scaled.rbegin(), scaled.rend()));
}

TEST(Family, YarnStretchesTheContext) {
  const ModelSpec spec = read("qwen3", R"("max_position_embeddings": 40960, "rope_scaling": {
    "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768})");
  EXPECT_EQ(spec.context, 131072);
  EXPECT_FLOAT_EQ(spec.ropes.at(0).scale, 1 + (0.1F * std::log(4.0F)));
}

TEST(Family, AnUnknownOneIsToldWhichWork) {
  EXPECT_THAT([] { read("bert", ""); }, refuses_with("\"bert\", but the supported families are "));
  EXPECT_THAT([] { read("bert", ""); },
              refuses_with("llama, ministral, ministral3, mistral3, mistral"));
}

TEST(Family, AFileGivenForTheFolderIsPointedOut) {
  const TempDir folder;
  EXPECT_THAT([&] { read_model_spec(folder.write("a.gguf", "")); }, refuses_with("is a file"));
}

TEST(Family, AcceptsTheValuesThatMeanWhatItComputes) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"llama", R"("rope_interleaved": false, "is_llama_config": true, "pretraining_tp": 1)"},
      {"gemma3_text", R"("attn_logit_softcapping": null, "use_bidirectional_attention": false)"},
      {"gemma4_text", R"("tuned_with": "a tool", "attention_dropout": 0.1, "made_up_scale": 0,
                         "use_bidirectional_attention": "vision", "num_experts": 8)"},
      {"qwen2", R"("use_mrope": false, "sliding_window": 32768, "use_sliding_window": false)"},
      {"qwen3_moe", R"("use_qk_norm": true, "shared_expert_intermediate_size": 0)"},
      {"qwen3_5_text", R"("attn_output_gate": true, "output_gate_type": "swish",
                          "mamba_ssm_dtype": "float32", "mlp_only_layers": [])"},
      {"qwen3_5_moe_text", R"("output_gate_type": null, "mlp_only_layers": [],
          "rope_parameters": {"mrope_interleaved": true, "mrope_section": [11, 11, 10]})"},
  };
  for (const auto& [family, members] : cases) {
    EXPECT_EQ(count_parameters(read(family, members)), count_parameters(read(family, "")));
  }
}

TEST(Family, RefusesByNameWhatItCannotCompute) {
  struct Case {
    const char* family;
    const char* members;
    const char* words;
  };
  const std::vector<Case> cases{
      {"gemma4_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping is 50"},
      {"gemma4_text", R"("use_bidirectional_attention": "all")", "use_bidirectional_attention"},
      {"gemma4_text", R"("enable_moe_block": true)", "top_k_experts is missing"},
      {"gemma4_text", R"("num_kv_shared_layers": 26)", "layer 5 has keys of its own"},
      {"gemma4_text", R"("vocab_size_per_layer_input": 9)", "needs a row"},
      {"gemma4_text", R"("global_head_dim": 1024)", "global_head_dim is 1024"},
      {"gemma4_text", R"("rope_theta": 1e4)", "belongs in rope_parameters"},
      {"gemma4_text", R"("per_layer_config": {"05": {"head_dim": 64}})", "layer 5 other heads"},
      {"gemma4_text", R"("per_layer_config": {"5x": {}})", "not the number of a layer"},
      {"gemma4_text", R"("per_layer_config": {"1": {"hidden_size": 8}})", "only the heads"},
      {"gemma4_text", R"("value_norm_scale": 2)", "value_norm_scale is set"},
      {"gemma4_unified_text", R"("hidden_size_per_layer_input": 8)", "per_layer_input is 8"},
      {"granite", R"("use_sandwich_norm": true)", "use_sandwich_norm is set"},
      {"qwen4_text", R"("indexer_logit_scale": 2)", "indexer_logit_scale is set"},
      {"qwen4_text", R"("hc_count": 1)", "hc_count is 1"},
      {"qwen4_text", R"("output_gate_type": "tanh")", "output_gate_type"},
      {"gemma3_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping is 50"},
      {"gemma3_text", R"("final_logit_softcapping": 30)", "final_logit_softcapping is 30"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("hidden_activation": "quick_gelu")", "hidden_activation"},
      {"gemma3_text", R"("query_pre_attn_scalar": 0)", "query_pre_attn_scalar"},
      {"gemma3_text", R"("sliding_window": null)", "sliding_window is null"},
      {"gemma3_text", R"("sliding_window_pattern": 0)", "sliding_window_pattern is 0"},
      {"gemma3_text", R"("_sliding_window_pattern": 2)", "_sliding_window_pattern is 2"},
      {"gemma3_text", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"gemma3_text", R"("rope_scaling": {"type": "linear", "factor": 8})", "rope_type is missing"},
      {"gemma3_text", R"("rope_scaling": {"rope_type": "yarn", "factor": 8})", "yarn"},
      {"gemma3_text", R"("rope_scaling": {"full_attention": {}})", "name it rope_parameters"},
      {"gemma3_text", R"("rope_parameters": {"rope_theta": 500})", "belongs in full_attention"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"},
      {"gpt2", R"("activation_function": "quick_gelu")", "quick_gelu"},
      {"gpt2", R"("n_head": 7)", "n_head is 7"},
      {"gpt2", R"("n_head": 1)", "head_dim 768"},
      {"gpt2", R"("n_embd": 0)", "n_embd is 0"},
      {"llama", R"("num_hidden_layers": 1000000000)", "num_hidden_layers"},
      {"llama", R"("vocab_size": -1)", "vocab_size is -1"},
      {"llama", R"("hidden_size": 4611686018427387904)", "hidden_size"},
      {"llama", R"("num_key_value_heads": 0)", "num_key_value_heads is 0"},
      {"llama", R"("num_key_value_heads": 5)", "do not divide 32"},
      {"llama", R"("head_dim": 514)", "head_dim is 514"},
      {"llama", R"("head_dim": 33)", "even"},
      {"llama", R"("rms_norm_eps": -1)", "rms_norm_eps"},
      {"llama", R"("sliding_window": 16)", "sliding_window"},
      {"llama", R"("is_causal": false)", "is_causal"},
      {"llama", R"("architectures": ["LlamaBidirectionalModel"])", "causal"},
      {"llama", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("rope_theta": 0)", "rope_theta"},
      {"llama", R"("rope_scaling": {"type": "dynamic"})", "rope_scaling.type is \"dynamic\""},
      {"llama",
       R"("rope_parameters": {"rope_type": "longrope", "short_factor": [1], "long_factor": [2]})",
       "longrope"},
      {"llama", R"("rope_scaling": {"factor": 2})", "rope_type is missing"},
      {"llama", R"("rope_scaling": {"type": "llama3", "factor": 2})", "low_freq_factor"},
      {"qwen2", R"("rope_parameters": {"full_attention": {}})", "one rope for all layers"},
      {"qwen2",
       R"("rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4})",
       "disagree on rope_theta"},
      {"qwen3", R"("layer_types": ["full_attention"])", "has 1 entries"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])", "linear_att"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])", "no sliding"},
      {"gpt_oss", R"("swiglu_limit": 10)", "swiglu_limit is 10"},
      {"gpt_oss", R"("hidden_act": "gelu")", "hidden_act"},
      {"gpt_oss", R"("experts_per_token": 2)", "experts_per_token is 2"},
      {"gpt_oss", R"("initial_context_length": 8192)", "initial_context_length is 8192"},
      {"gpt_oss", R"("num_local_experts": 0)", "every layer has experts"},
      {"qwen3_moe", R"("swiglu_limit": 7)", "swiglu_limit is 7"},
      {"qwen3_moe", R"("num_experts": 4)", "each token chooses 8 experts"},
      {"qwen3_moe", R"("num_experts_per_tok": 0)", "num_experts_per_tok is 0"},
      {"qwen3_moe", R"("num_experts": 4096, "num_hidden_layers": 4096)", "experts in all"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step is 0"},
      {"qwen3_5_text", R"("linear_num_key_heads": 5)", "does not divide 32 value heads"},
      {"qwen3_5_text", R"("linear_conv_kernel_dim": 17)", "linear_conv_kernel_dim is 17"},
      {"qwen3_5_text", R"("partial_rotary_factor": 0.1)", "turns 25 of a head's 256"},
      {"qwen3_5_text", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "only full_attention and linear_attention"},
      {"qwen3_5_moe_text", R"("num_experts": 0)", "num_experts is 0"},
      {"qwen3_5_text", R"("output_gate_type": "made_up")", "output_gate_type is \"made_up\""},
      {"qwen3_5_moe_text", R"("output_gate_type": "sigmoid")", "only silu or swish"},
      {"qwen3_5_text", R"("attn_output_gate": false)", "attn_output_gate is false"},
      {"qwen3_5_text", R"("mamba_ssm_dtype": "int8")", "mamba_ssm_dtype"},
      {"qwen3_5_text", R"("sliding_window": 16)", "sliding_window is 16"},
      {"qwen3_5_moe_text", R"("norm_topk_prob": false)", "norm_topk_prob is false"},
      {"qwen3_5_moe_text", R"("mlp_only_layers": [0])", "mlp_only_layers"},
      {"qwen3_5_moe_text", R"("decoder_sparse_step": 2)", "decoder_sparse_step is 2"},
      {"qwen3_moe", R"("scoring_func": "sigmoid")", "scoring_func"},
      {"qwen3_moe", R"("routed_scaling_factor": 2.5)", "routed_scaling_factor is 2.5"},
      {"qwen3_moe", R"("layer_types": ["sliding_attention"])", "only full_attention"},
      {"qwen3", R"("use_qk_norm": false)", "use_qk_norm is false"},
      {"qwen2", R"("final_logit_softcapping": 30)", "final_logit_softcapping is 30"},
      {"mistral", R"("rope_parameters": {"llama_4_scaling_beta": 0.1})", "llama_4_scaling_beta"},
      {"granite", R"("logits_scaling": 0)", "logits_scaling is 0"},
      {"llama", R"("residual_multiplier": 0.5)", "residual_multiplier is 0.5"},
      {"llama", R"("no_rope_layer_interval": 4)", "no_rope_layer_interval"},
      {"ministral3", R"("rope_parameters": {"rope_theta": 500})",
       "llama_4_scaling_beta is missing"},
      {"mixtral", R"("num_local_experts": 0)", "num_local_experts is 0"},
      {"olmo2", R"("clip_qkv": 8)", "clip_qkv is 8"},
      {"olmo3", R"("rope_theta": 10000)", "whether local layers use it"},
      {"olmo3", R"("rope_scaling": {"type": "yarn", "factor": 8})", "rope_type is missing"},
      {"phi3", R"("lm_head_bias": true)", "lm_head_bias is true"},
      {"phi3", R"("rope_scaling": {"type": "su", "long_mscale": 1.2})", "long_mscale"},
      {"smollm3", R"("no_rope_layers": [1])", "there are more layers"},
      {"qwen3_vl_moe", R"("text_config": {"norm_topk_prob": false})", "norm_topk_prob is false"},
      {"mistral3", R"("text_config": {"model_type": "mistral4"})", "\"mistral4\""},
      {"mistral", R"("logit_scale": 0.5)", "logit_scale is 0.5"},
      {"llama", R"("rope_interleaved": true)", "rope_interleaved is true"},
      {"llama", R"("layer_types": ["made_up"])", "layer_types has \"made_up\""},
      {"llama", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gpt2", R"("position_embedding_type": "alibi")", "position_embedding_type"},
      {"gpt2", R"("sliding_window": 16)", "sliding_window is 16"},
  };
  for (const Case& bad : cases) {
    EXPECT_THAT([&] { read(bad.family, bad.members); }, refuses_with(bad.words)) << bad.members;
  }
}

}  // namespace
}  // namespace shardlm
