// What all the ways of running `generate` start from, wherever that is led, and how they tell their
// speed.
#pragma once

#include <fmt/format.h>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/stopwatch.h"
#include "serve/batch/line.h"

namespace shardlm {

// The ranks, once they have loaded the model.
struct LoadedJob {
  Replier& replier;
  int64_t context = 0;
  // "2 ranks x 1 thread, avx2, bf16"
  std::function<std::string()> describe;
};

struct GenerateRun {
  using Work = std::function<void(const LoadedJob&)>;

  Console console;
  const OpenedModel& model;
  std::optional<Tokenizer> tokenizer;
  batch::Defaults defaults;
  bool json = false;
  StepLimits limits;
  // Loads the model with a cache for the demand, and runs the work. At most once.
  std::function<void(const KvDemand&, const Work&)> lead;
  // Making it gives the notes on settings that have no effect.
  Request usual = defaults.reply.defaults_for(model.text, tokenizer, console);
};

class Speedometer {
 public:
  void count_token() {
    last_token_s_ = since_start_.seconds();
    if (tokens_++ == 0) first_token_s_ = last_token_s_;
  }

  // A line for standard error.
  std::string summary(const LoadedJob& job, bool is_batch) const {
    if (tokens_ == 0) return "";
    return fmt::format("[{}; {}]\n", describe(is_batch), job.describe());
  }

 private:
  std::string describe(bool is_batch) const {
    const auto tokens = static_cast<double>(tokens_);
    if (is_batch) {
      return fmt::format("{} tokens in {:.2f} s, {:.1f} tokens/s", tokens_, last_token_s_,
                         tokens / last_token_s_);
    }
    std::string first = fmt::format("first token in {:.0f} ms", 1000 * first_token_s_);
    if (tokens_ == 1) return first;
    return fmt::format("{}, then {} more at {:.1f} tokens/s", first, tokens_ - 1,
                       (tokens - 1) / (last_token_s_ - first_token_s_));
  }

  Stopwatch since_start_;
  int64_t tokens_ = 0;
  double first_token_s_ = 0;
  double last_token_s_ = 0;
};

}  // namespace shardlm
