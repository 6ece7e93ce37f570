// Loads a model over the ranks and generates from it, in one call or step by step.
#pragma once

#include <mpi.h>

#include <shardlm/export.h>
#include <shardlm/ranks.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm::v1 {

enum class WeightFormat { f32, bf16, q8, q4, q6 };

enum class KvType { f32, bf16, q8 };

struct DecoderSettings {
  // A Hugging Face folder, a GGUF file, or a hub id, which is downloaded if need be. Empty: the
  // adapter's base.
  std::string model{};
  // The folder of a LoRA adapter, whose own tokenizer and template are used. Empty: none.
  std::filesystem::path adapter{};
  // Unset: a GGUF file's own types, bf16 for a bf16 checkpoint, else f32.
  std::optional<WeightFormat> weights{};
  RankSettings ranks{};
  // Consecutive ranks form this many groups, each with a range of the layers.
  int stages = 1;
  // These two bound the KV cache. Unset: the model's context, or as much of it as fits.
  int max_batch_size = 64;
  std::optional<int64_t> max_context{};
  // A folder in which each rank keeps its packed weights, to load faster next time. Only for CPUs.
  // Empty: none.
  std::filesystem::path weight_cache{};
  // Of the KV cache. Unset: to suit the weights.
  std::optional<KvType> kv{};
  // What guesses tokens ahead in generate(): "auto", "off", "lookup", or the folder or hub id of a
  // small model with the same vocabulary. On CPUs it changes nothing but the speed.
  std::string draft = "auto";
};

// The defaults are greedy, with every filter off. They apply in transformers' order.
struct Sampling {
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  uint64_t seed = 0;
};

struct GenerateSettings {
  // Unset: until EOS, the chat template's end of turn, or a full context.
  std::optional<int64_t> max_tokens{};
  Sampling sampling{};
  // A reply ends before any of these, except within a thought at its start.
  std::vector<std::string> stop{};
  bool ignore_eos = false;
  // Gets each piece of a reply as it is made, on rank 0. If it throws, all ranks throw Error.
  std::function<void(size_t prompt, std::string_view text)> on_text{};
};

using TokenIds = std::vector<int32_t>;

struct Message {
  std::string role{};
  std::string content{};
};

enum class FinishReason { stop, length };

struct Completion {
  // With the final EOS, if any.
  TokenIds token_ids{};
  // Under the logits as the model gave them.
  std::vector<float> logprobs{};
  // Without EOS or the stop string. Empty if the model has no tokenizer.
  std::string text{};
  FinishReason finish_reason = FinishReason::length;
  // How many guessed tokens were checked, and how many of those were right.
  int64_t drafted = 0;
  int64_t accepted = 0;
};

// A model whose weights are cut over the ranks. All its calls are collective, the destructor too,
// unless they say otherwise. Prompts and sampling are rank 0's, and every rank gets the results.
class TpDecoder {
 public:
  // Works on a copy of `communicator`, so the caller's own messages are safe.
  SHARDLM_API TpDecoder(MPI_Comm communicator, const DecoderSettings& settings);
  SHARDLM_API ~TpDecoder();
  TpDecoder(const TpDecoder&) = delete;
  TpDecoder& operator=(const TpDecoder&) = delete;

  // These three are not collective. The first adds the tokenizer's special tokens, and the second
  // applies the chat template.
  SHARDLM_API TokenIds encode(std::string_view text) const;
  SHARDLM_API TokenIds encode_chat(const std::vector<Message>& messages) const;
  SHARDLM_API std::string decode(const TokenIds& ids) const;

  // Not collective. The sampling, length and stop strings of the model's generation_config.json,
  // with which the program generates. The seed is 0.
  SHARDLM_API GenerateSettings model_defaults() const;

  // A completion for each prompt, of which there may be any number. It drops set_prompts()'s batch.
  SHARDLM_API std::vector<Completion> generate(const std::vector<TokenIds>& prompts,
                                               const GenerateSettings& settings = {});

  // Step by step: set_prompts(), forward_context(), and then LogitProcessor::forward() and
  // forward_generate() in turns. EOS is a token like any other here.
  SHARDLM_API void set_prompts(const std::vector<TokenIds>& prompts);
  // Reads the prompts.
  SHARDLM_API void forward_context();
  // Reads the tokens that were sampled last.
  SHARDLM_API void forward_generate();
  // Goes back to before forward_context(), with nothing cached.
  SHARDLM_API void reset_generate_progress();
  // Waits until every rank's device has finished its work.
  SHARDLM_API void sync();

 private:
  friend class LogitProcessor;
  struct State;
  std::unique_ptr<State> state_;
};

// Samples from the logits of a decoder, which must outlive it.
class LogitProcessor {
 public:
  explicit LogitProcessor(TpDecoder& decoder, const Sampling& sampling = {})
      : decoder_(&decoder), sampling_(sampling) {}

  // Collective. Appends a token to each sequence, and returns them in the order of the prompts.
  SHARDLM_API TokenIds forward();

 private:
  TpDecoder* decoder_;
  Sampling sampling_;
};

}  // namespace shardlm::v1
