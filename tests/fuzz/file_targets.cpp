#include <fmt/format.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "formats/data/data_file.h"
#include "formats/embedding_recipe.h"
#include "formats/generation_config.h"
#include "formats/weights/safetensors.h"
#include "fuzz/targets.h"
#include "model/adapters/adapter_config.h"
#include "model/families/family.h"
#include "model/weights/weight_layout.h"
#include "support/safetensors_bytes.h"
#include "support/temp_dir.h"
#include "train/checkpoint/checkpoint.h"
#include "train/deepspeed/config.h"

namespace shardlm {
namespace {

// Takes the text up to the next '|' off the front.
std::string_view take_part(std::string_view& input) {
  const std::string_view part = input.substr(0, input.find('|'));
  input.remove_prefix(std::min(input.size(), part.size() + 1));
  return part;
}

// From a header and data. The header's length is put right, or nearly every change would spoil it.
std::string take_safetensors(std::string_view& input) {
  const std::string_view header = take_part(input);
  return safetensors_bytes(header, take_part(input));
}

void read_tensors(const std::filesystem::path& path) {
  for (const auto& [name, tensor] : open_safetensors(path)) {
    std::vector<std::byte> bytes(tensor.bytes.size());
    tensor.read(0, bytes);
  }
}

void read_model_config(const TempDir& folder, std::string_view text) {
  folder.write("config.json", text);
  const ModelSpec spec = read_model_spec(folder.path());
  read_generation_config(folder.path());
  invariant(lay_out_weights(spec, WeightFormat::q4, {1, {1, 1, 1}}).bytes > 0, "weights take room");
}

void read_adapter_config(const TempDir& folder, std::string_view text) {
  folder.write("adapter_config.json", text);
  const AdapterConfig config(folder.path());
  const std::string module = "model.layers.0.self_attn.q_proj";
  config.targets(module);
  config.scale(module);
  config.saves(module + ".weight");
  config.targets_parameter(module + ".weight");
  invariant(config.rank(module) > 0, "an adapter has a rank");
}

}  // namespace

FuzzTarget safetensors_target() {
  const std::string header = R"({"__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
    "b": {"dtype": "BF16", "shape": [], "data_offsets": [8, 10]},
    "c": {"dtype": "I64", "shape": [0, 3], "data_offsets": [10, 10]}})";
  return {{"parts|" + header + "|0123456789", "whole|" + safetensors_bytes(header, "0123456789")},
          [folder = std::make_shared<TempDir>()](std::string_view input) {
            const bool is_whole = take_part(input) == "whole";
            read_tensors(folder->write("model.safetensors",
                                       is_whole ? std::string(input) : take_safetensors(input)));
          }};
}

FuzzTarget embedding_recipes_target() {
  return {
      {R"([{"path": "", "type": "a.Transformer"}, {"path": "", "type": "a.Pooling"}]|
    {"pooling_mode": ["mean", "max"], "pooling_mode_lasttoken": true, "include_prompt": true}|
    {"prompts": {"q": "Q: "}, "default_prompt_name": "q", "truncate_dim": 8}|
    {"max_seq_length": 9, "do_lower_case": false, "modality_config": {"message": {}}})"},
      [folder = std::make_shared<TempDir>()](std::string_view input) {
        for (const char* name : {"modules.json", "config.json", "config_sentence_transformers.json",
                                 "sentence_bert_config.json"}) {
          folder->write(name, take_part(input));
        }
        read_embedding_recipe(folder->path());
      }};
}

FuzzTarget configs_target() {
  const auto model = [](std::string_view family, std::string_view more) {
    return fmt::format(
        R"(model|{{"model_type": "{}", "vocab_size": 50, "hidden_size": 48, "head_dim": 16,
        "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5,
        "hidden_act": "silu", "tie_word_embeddings": true, "eos_token_id": [1, 2], {}}})",
        family, more);
  };
  return {
      {R"(model|{"model_type": "gpt2", "vocab_size": 5, "n_positions": 3, "n_embd": 36,
         "n_head": 2, "n_layer": 1, "n_inner": 70, "do_sample": true, "temperature": 0.7,
         "top_k": 5, "top_p": 0.9, "max_new_tokens": 9, "stop_strings": ["a"]})",
       model("llama", R"("rope_theta": 500, "rope_scaling": {"rope_type": "llama3", "factor": 8,
         "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32})"),
       model("mistral", R"("sliding_window": 8,
         "rope_parameters": {"rope_type": "linear", "rope_theta": 100, "factor": 2})"),
       model("qwen2", R"("use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1)"),
       model("qwen3", R"("layer_types": ["full_attention", "full_attention"], "rope_scaling": {
         "type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1,
         "original_max_position_embeddings": 16})"),
       R"(model|{"model_type": "qwen3_5_moe", "tie_word_embeddings": true, "eos_token_id": 3,
         "architectures": ["Qwen3_5MoeForConditionalGeneration"], "text_config": {"vocab_size": 50,
         "hidden_size": 48, "num_hidden_layers": 2, "num_experts": 3, "num_experts_per_tok": 2,
         "eos_token_id": 4}, "quantization_config": {"quant_method": "fp8",
         "weight_block_size": [128, 128]}})",
       R"(adapter|{"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_rslora": true, "bias": "none",
         "target_modules": ["q_proj", "v_proj"], "rank_pattern": {"q_proj": 2},
         "modules_to_save": ["norm"], "target_parameters": ["down_proj"], "peft_version": "0.19.1",
         "alpha_pattern": {"layers.0.self_attn.q_proj": 3}})",
       R"(deepspeed|{"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2,
         "gradient_accumulation_steps": "auto", "gradient_clipping": 1, "bf16": {"enabled": true},
         "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "betas": [0.9, 0.99], "eps": 1e-8}},
         "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": 0,
           "warmup_max_lr": 0.01, "warmup_num_steps": 5, "total_num_steps": 20}},
         "zero_optimization": {"stage": 3, "overlap_comm": true}})"},
      [folder = std::make_shared<TempDir>()](std::string_view input) {
        const std::string_view kind = take_part(input);
        if (kind == "model") {
          read_model_config(*folder, input);
        } else if (kind == "adapter") {
          read_adapter_config(*folder, input);
        } else {
          TrainSettings settings;
          apply_deepspeed_config({"ds.json", std::string(input)}, 3, {}, settings);
        }
      }};
}

void read_every_row(const std::filesystem::path& path) {
  const DataFile file(path);
  for (int64_t index = 0; index < file.size(); ++index) {
    file.where(index);
    if (file.is_plain_text()) {
      file.passage(index);
    } else {
      file.row(index);
    }
  }
}

FuzzTarget data_sets_target() {
  return {{R"(jsonl|{"text": "a"}
{"prompt": "a", "completion": "b"}
{"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 0]})",
           R"(json|[{"instruction": "a", "input": "b", "output": "c"},
 {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
 {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}])",
           R"(jsonl|{"chosen": "a b", "rejected": "a c"}
{"prompt": "a", "chosen": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
 "rejected": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "c"}]})",
           "csv|prompt,completion\r\n\"a \"\"b\"\"\nc\",d\r\n\r\ne,f\r\n",
           "csv|id;input_ids\n1;[1, 2]\n2;[3, 4]\n", "tsv|text\tid\na b\t1\n",
           "txt|One line.\r\n\r\nAnother, caf\xC3\xA9.\n"},
          [folder = std::make_shared<TempDir>()](std::string_view input) {
            constexpr std::array<std::string_view, 4> kinds{"json", "csv", "tsv", "txt"};
            const auto* kind = std::ranges::find(kinds, take_part(input));
            read_every_row(folder->write(
                fmt::format("data.{}", kind == kinds.end() ? "jsonl" : *kind), input));
          }};
}

FuzzTarget checkpoints_target() {
  return {{R"({"format": 1, "steps_done": 4, "ranks": 2, "identity": {"--lr": "0.1"}})"
           R"(|{"a:0:3": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}|01234567)"
           R"(|{"a:2:3": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},)"
           R"(  "b:0:1": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}}|01234567)"},
          [output = std::make_shared<TempDir>()](std::string_view input) {
            const std::filesystem::path folder = "checkpoints/save-1-step-4";
            output->write(folder / "state.json", take_part(input));
            output->write(folder / "rank-0.safetensors", take_safetensors(input));
            output->write(folder / "rank-1.safetensors", take_safetensors(input));
            std::array<float, 2> values{};
            find_checkpoint(output->path())->read("a", 3, 1, values);
          }};
}

}  // namespace shardlm
