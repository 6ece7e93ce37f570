// shardlm generate: continues one prompt as a stream, or a file of them as a batch.
#include <fmt/format.h>
#include <chrono>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/prompt_flags.h"
#include "cli/reply_command.h"
#include "formats/json/json_file.h"
#include "launch/output.h"

namespace shardlm {
namespace {

enum class Style { json, text, ids };

// Prints results in the order of the requests, each as soon as those before it are out.
class ResultPrinter {
 public:
  ResultPrinter(std::span<const Request> requests, Style style)
      : requests_(requests),
        style_(style),
        streams_(style == Style::text && requests.size() == 1) {}

  void on_text(std::string_view text) const {
    if (streams_) print_output(text);
  }

  void on_finish(size_t request, const Completion& completion) {
    waiting_[request] = (streams_ ? "" : format(request, completion)) + '\n';
    while (const auto next = waiting_.extract(printed_)) {
      print_output(next.mapped());
      ++printed_;
    }
  }

 private:
  std::string format(size_t index, const Completion& completion) const {
    // Replies have line breaks of their own, so each gets a heading.
    if (style_ == Style::text) return fmt::format("==> {} <==\n{}", index + 1, completion.text);
    if (style_ == Style::ids) {
      const std::string list = Json(completion.tokens).dump();
      return list.substr(1, list.size() - 2);
    }
    const bool stopped = completion.finish_reason == FinishReason::stop;
    return Json{{"prompt_ids", requests_[index].prompt},
                {"token_ids", completion.tokens},
                {"logprobs", completion.logprobs},
                {"text", completion.text},
                {"finish_reason", stopped ? "stop" : "length"}}
        .dump();
  }

  std::span<const Request> requests_;
  Style style_;
  bool streams_;
  std::map<size_t, std::string> waiting_;
  size_t printed_ = 0;
};

class Speedometer {
 public:
  void count_token() {
    last_token_s_ = std::chrono::duration<double>(Clock::now() - start_).count();
    if (tokens_++ == 0) first_token_s_ = last_token_s_;
  }

  std::string summary(size_t requests) const {
    const auto tokens = static_cast<double>(tokens_);
    if (requests > 1) {
      return fmt::format("{} tokens in {:.2f} s, {:.1f} tokens/s", tokens_, last_token_s_,
                         tokens / last_token_s_);
    }
    std::string first = fmt::format("first token in {:.0f} ms", 1000 * first_token_s_);
    if (tokens_ == 1) return first;
    return fmt::format("{}, then {} more at {:.1f} tokens/s", first, tokens_ - 1,
                       (tokens - 1) / (last_token_s_ - first_token_s_));
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
  int64_t tokens_ = 0;
  double first_token_s_ = 0;
  double last_token_s_ = 0;
};

class GenerateCommand final : public ReplyCommand {
 public:
  Usage usage() const override {
    return {"generate", "Continue a prompt, or a batch of them",
            "shardlm generate --ranks 2 --chat --prompt 'Why is the sky blue?'"};
  }

  void add_flags(Flags& flags) override {
    model_flags.add_to(flags);
    model_flags.add_adapter_to(flags);
    model_flags.add_weight_cache_to(flags);
    prompts_.add_to(flags);
    reply_flags.add_to(flags);
    job.add_to(flags);
    job.cut.add_stages_to(flags);
    job.add_profile_to(flags);
    add_json_flag(flags, json_);
  }

  void run(Launcher& launcher) override {
    prompts_.check();
    ReplyCommand::run(launcher);
  }

 private:
  void lead(const Rank& rank, const OpenedModel& model) const override {
    const std::optional<Tokenizer> tokenizer = open_tokenizer(model);
    const Request defaults = reply_flags.defaults_for(model.text, tokenizer);
    std::vector<Request> requests;
    for (std::vector<int32_t>& prompt : prompts_.read(model, tokenizer)) {
      Request& request = requests.emplace_back(defaults);
      request.prompt = std::move(prompt);
      request.sampling.seed = reply_flags.next_seed();
    }

    const Style plain_style = tokenizer ? Style::text : Style::ids;
    ResultPrinter printer(requests, json_ ? Style::json : plain_style);
    const KvDemand demand =
        kv_demand(requests, model.spec.context, model.settings_for(rank).limits);
    with_generator(rank, model, demand, tokenizer, [&](Generator& generator, int64_t /*context*/) {
      Speedometer speed;
      generator.generate(requests,
                         {.on_token =
                              [&](size_t, const ScoredToken&, std::string_view text) {
                                speed.count_token();
                                printer.on_text(text);
                              },
                          .on_finish = std::bind_front(&ResultPrinter::on_finish, &printer)});
      if (json_) return;
      print_log(fmt::format("[{}; {}]\n", speed.summary(requests.size()),
                            describe_job(rank, model.format)));
    });
  }

  std::optional<Tokenizer> open_tokenizer(const OpenedModel& model) const {
    if (reply_flags.has_stop_strings(model.text)) return model.text.open_tokenizer();
    if (!has_tokenizer(model.text.tokenizer_folder)) return std::nullopt;
    try {
      return model.text.open_tokenizer();
    } catch (const InputError& error) {
      if (prompts_.ids.empty()) throw;
      print_log(fmt::format("note: the reply will have no text: {}\n", error.what()));
      return std::nullopt;
    }
  }

  PromptFlags prompts_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> generate_command() {
  return std::make_unique<GenerateCommand>();
}

}  // namespace shardlm
