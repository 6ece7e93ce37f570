#include <memory>

#include "formats/generation_config.h"
#include "formats/gguf/writer.h"
#include "fuzz/targets.h"
#include "model/families/family.h"
#include "model/gguf/gguf_metadata.h"
#include "model/gguf/gguf_parameters.h"
#include "model/gguf/gguf_tensors.h"
#include "model/parameters/float_rows.h"
#include "model/weights/weight_layout.h"
#include "support/temp_dir.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {
namespace {

void add_small_vocabulary(bool has_scores, gguf::HeaderWriter& header) {
  header.add_text("tokenizer.ggml.model", has_scores ? "llama" : "gpt2");
  header.add_text("tokenizer.ggml.pre", "smollm");
  header.add_list("tokenizer.ggml.tokens",
                  std::vector<std::string>{"<s>", "a", "b", "ab", "<0x0A>"});
  header.add_list("tokenizer.ggml.token_type", std::vector<int32_t>{3, 1, 1, 1, 6});
  header.add_list("tokenizer.ggml.scores", std::vector<float>{0, -1, -2, -3, 0});
  header.add_list("tokenizer.ggml.merges", std::vector<std::string>{"a b"});
  header.add_u32("tokenizer.ggml.bos_token_id", 0);
  header.add_f32("general.sampling.temp", 0.5);
}

// A header alone.
std::string gguf_seed(std::string_view family, std::string_view more, bool has_scores) {
  const TempDir folder;
  folder.write("config.json",
               fmt::format(R"({{"model_type": "{}", "vocab_size": 5, "hidden_size": 32,
    "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 8{}}})",
                           family, more));
  const ModelSpec spec = read_model_spec(folder.path());
  gguf::HeaderWriter header;
  add_gguf_architecture(spec, header);
  add_small_vocabulary(has_scores, header);
  for (const GgufTensor& tensor : plan_gguf_tensors(spec, GgufFileType::q4_k_m)) {
    header.add_tensor(tensor.name(), tensor.shape(), tensor.type);
  }
  return header.finish();
}

void read_gguf(const std::filesystem::path& file) {
  ModelSpec spec = read_model_spec(file);
  read_generation_config(file);
  if (has_tokenizer(file)) Tokenizer(file).encode("ab a\n", /*add_special_tokens=*/true);
  const WeightFormat format = keep_gguf_formats(file, spec);
  invariant(lay_out_weights(spec, format, {1, {1, 1, 1}}).bytes > 0, "weights take room");
  const auto source = open_checkpoint(file, spec);
  for (const Parameter& parameter : spec.parameters) {
    const Range last{parameter.rows - 1, parameter.rows};
    std::vector<float> values(parameter.columns);
    read_float_rows(*source, parameter, last, values);
    if (!parameter.format || !is_coded(*parameter.format)) continue;
    std::vector<std::byte> words(MatrixShape{1, parameter.columns, *parameter.format}.row_bytes());
    source->read_coded_rows(parameter, last, words);
  }
}

}  // namespace

FuzzTarget gguf_target() {
  constexpr std::string_view hybrid = R"(, "full_attention_interval": 2, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32)";
  return {{gguf_seed("llama", R"(, "rope_scaling": {"type": "linear", "factor": 2})", true),
           gguf_seed("gemma3_text", R"(, "sliding_window": 4)", true), gguf_seed("gpt2", "", false),
           gguf_seed("qwen3_5_moe_text", hybrid, false)},
          [folder = std::make_shared<TempDir>()](std::string_view input) {
            // The tensors are zeros, so that every change falls in the header.
            constexpr size_t tensor_bytes = 65536;
            read_gguf(folder->write("model.gguf", std::string(input).append(tensor_bytes, '\0')));
          }};
}

}  // namespace shardlm
