// shardlm perplexity: how well a model predicts a text file.
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "formats/json/json_file.h"
#include "infer/perplexity.h"
#include "launch/output.h"
#include "text/tokenizer/long_text.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {
namespace {

constexpr int64_t default_window = 1024;

std::vector<int32_t> read_ids(const std::string& file, const OpenedModel& model) {
  std::string text = read_text_file(file);
  size_t kept = 0;
  for (size_t index = 0; index < text.size(); ++index) {
    if (text[index] != '\r' || text[index + 1] != '\n') text[kept++] = text[index];
  }
  text.resize(kept);

  const Tokenizer tokenizer = model.text.open_tokenizer();
  std::vector<int32_t> ids;
  try {
    ids = encode_in_pieces(tokenizer, text);
  } catch (const InputError& error) {
    throw InputError("{}: {}", file, error.what());
  }
  if (ids.size() < 2) throw InputError("{}: it takes at least two tokens to predict one", file);
  if (const int32_t id = std::ranges::max(ids); id >= model.spec.vocabulary) {
    throw InputError("{}: has token {}, but the model's vocabulary ends at {}", file, id,
                     model.spec.vocabulary - 1);
  }
  return ids;
}

double mean_loss(const TextScore& score) {
  return score.loss_sum / static_cast<double>(score.targets);
}

class PerplexityCommand final : public JobCommand {
 public:
  Usage usage() const override {
    return {"perplexity", "Measure how well a model predicts a text",
            "shardlm perplexity --text book.txt --weights q4"};
  }

  void add_flags(Flags& flags) override {
    model_.add_to(flags);
    model_.add_adapter_to(flags);
    model_.add_weight_cache_to(flags);
    flags.add_text({"--text", "FILE", "The text, in UTF-8"}, text_);
    flags.add_number({"--max-length", "N", "Tokens in a window (default: up to 1024)"}, window_,
                     {2, 2e9});
    job.add_to(flags);
    job.cut.add_stages_to(flags);
    job.add_profile_to(flags);
    add_json_flag(flags, json_);
  }

  void run(Launcher& launcher) override {
    if (text_.empty()) throw InputError("--text is missing: name a text file");
    window_for(model_.open().spec);
    launcher.run_job(*this, "");
  }

  std::string run_rank(const Rank& rank) override {
    const OpenedModel model = model_.open(rank);
    const int64_t window = window_for(model.spec);
    const bool leads = rank.communicator.rank() == 0;
    const std::vector<int32_t> ids = leads ? read_ids(text_, model) : std::vector<int32_t>{};
    DecoderSettings settings = model.settings_for(rank);
    settings.limits = {.tokens = 192, .sequences = 192};
    settings.kv.least_tokens = std::min(window, std::ssize(ids));
    rank.communicator.broadcast_when_ready(std::as_writable_bytes(std::span(&settings.kv, 1)), 0);

    TpDecoder decoder = model.load(rank, settings);
    if (leads) report(score_text(decoder, ids, window, show_progress), window);
    while (decoder.step()) {
    }
    decoder.sync();
    return "";
  }

 private:
  int64_t window_for(const ModelSpec& spec) const {
    const int64_t window = window_.value_or(std::min(default_window, spec.context));
    if (window > spec.context) {
      throw InputError("--max-length {} is past the model's context of {}", window, spec.context);
    }
    return window;
  }

  static void show_progress(const TextScore& score) {
    if (isatty(STDERR_FILENO) == 0) return;
    print_log(
        fmt::format("{:.3f} after {} tokens\x1b[K\r", std::exp(mean_loss(score)), score.targets));
  }

  void report(const TextScore& score, int64_t window) const {
    if (isatty(STDERR_FILENO) != 0) print_log("\x1b[K");
    const double loss = mean_loss(score);
    // JSON has no infinity.
    const double perplexity = std::exp(std::min(loss, 700.0));
    print_output(
        json_ ? fmt::format(R"({{"perplexity": {}, "loss": {}, "targets": {}, "max_length": {}}})"
                            "\n",
                            perplexity, loss, score.targets, window)
              : fmt::format("perplexity {:.4f} over {} tokens, in windows of {}\n", perplexity,
                            score.targets, window));
  }

  ModelFlags model_;
  std::string text_;
  std::optional<int64_t> window_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> perplexity_command() {
  return std::make_unique<PerplexityCommand>();
}

}  // namespace shardlm
