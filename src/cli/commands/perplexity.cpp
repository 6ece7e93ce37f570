// shardlm perplexity: how well a model predicts a text file.
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "launch/output.h"
#include "measure/perplexity.h"

namespace shardlm {
namespace {

constexpr int64_t default_window = 1024;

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
    add_model_flags(flags, model_);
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
    window_for(model_.with_context(window_).open(console()).spec);
    launcher.run_job(*this, "");
  }

  std::string run_rank(const Rank& rank) override {
    const OpenedModel model = model_.with_context(window_).open(rank);
    const int64_t window = window_for(model.spec);
    const TextScore score = score_file(rank, model, text_, window, show_progress);
    if (rank.is_first()) report(score, window);
    return "";
  }

 private:
  int64_t window_for(const ModelSpec& spec) const {
    return within_context(spec, "--max-length", window_, default_window);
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

  ModelSettings model_;
  std::string text_;
  std::optional<int64_t> window_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> perplexity_command() {
  return std::make_unique<PerplexityCommand>();
}

}  // namespace shardlm
