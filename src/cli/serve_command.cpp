// shardlm serve: OpenAI's HTTP API and a chat page on rank 0, while the others run its steps.
#include <fmt/format.h>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/own_cores.h"
#include "launch/output.h"
#include "launch/signals.h"
#include "serve/engine.h"
#include "serve/server.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// Without --max-context, the server is refused for lack of memory only if it could not hold this.
constexpr int64_t least_context = 1024;
// Without --kv-memory, old prefixes take up the host's memory for this many tokens, or one context.
constexpr int64_t kept_tokens = 32768;
// And for this many, a recurrent state and a window.
constexpr int64_t kept_prefixes = 32;

// A signal handler may do no more than set a flag, so a thread looks at it.
std::jthread drain_on_sigterm(Engine& engine, Server& server) {
  defer_termination();
  return std::jthread([&engine, &server](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    while (!std::condition_variable_any().wait_for(lock, stop, 100ms, is_termination_requested)) {
      if (stop.stop_requested()) return;
    }
    engine.drain();
    server.log("stopping once the open requests have finished");
  });
}

class ServeCommand final : public JobCommand {
 public:
  Usage usage() const override {
    return {"serve", "Serve a model over OpenAI's HTTP API, with a chat page",
            "shardlm serve --ranks 2 --port 8000"};
  }

  void add_flags(Flags& flags) override {
    model_flags_.add_to(flags);
    model_flags_.add_adapter_to(flags);
    model_flags_.add_weight_cache_to(flags);
    flags.add_text({"--chat-template", "FILE", "A Jinja template to use in place of the model's"},
                   chat_template_);
    flags.add_text(
        {"--served-model-name", "NAME", "What clients call the model (default: --model)"}, name_);
    flags.add_text({"--host", "ADDRESS", "Where to listen"}, server_.host);
    flags.add_number({"--port", "N", "The port; 0 takes any free one"}, server_.port, {0, 65535});
    flags.add_text(
        {"--api-key", "KEY", "The key that clients must send (default: $SHARDLM_API_KEY)"},
        api_key_);
    flags.add_texts({"--allow-origin", "URL", "A web origin that may call; may be given again"},
                    server_.allowed_origins);
    flags.add_number(
        {"--max-context", "N", "Most tokens of a prompt and its reply (default: the model's)"},
        max_context_, {2, 2e9});
    flags.add_number({"--kv-memory", "MIB", "The KV cache of all ranks (default: as needed)"},
                     kv_memory_mb_, {0.001, 1e9});
    job.add_to(flags);
    job.cut.add_stages_to(flags);
  }

  bool saves_on_sigterm() const override { return true; }

  void run(Launcher& launcher) override {
    if (api_key_ && api_key_->empty()) {
      throw InputError("--api-key is empty; give a key, or leave the flag out to ask for none");
    }
    const OpenedModel model = checked(model_flags_.open());
    if (chat_template_) model.text.open_template();
    launcher.run_job(*this, "");
  }

  std::string run_rank(const Rank& rank) override {
    const OpenedModel model = checked(model_flags_.open(rank));
    if (rank.communicator.rank() == 0) {
      lead(rank, model);
      return "";
    }
    // Until rank 0 is ready a SIGTERM ends it, and with it the job.
    defer_termination();
    TpDecoder decoder = model.load(rank, settings_for(rank, model));
    while (decoder.step()) {
    }
    return "";
  }

 private:
  OpenedModel checked(OpenedModel model) const {
    if (max_context_ > model.spec.context) {
      throw InputError("--max-context {} is past the model's context of {}", *max_context_,
                       model.spec.context);
    }
    if (chat_template_) model.text.chat_template = *chat_template_;
    return model;
  }

  void lead(const Rank& rank, const OpenedModel& model) const {
    const ServedModel served{name_.value_or(model.name), model.text, model.text.open_tokenizer()};
    // The server's threads start out with this one's cores.
    const OwnCores cores(rank.placement);
    cores.use_all();
    const ServerSettings settings = server_settings();
    Server server(settings);
    cores.use_first();
    if (server.is_exposed() && settings.api_key.empty()) {
      print_log(
          "warning: anyone who can reach this machine can use the model; set --api-key or "
          "SHARDLM_API_KEY\n");
    }

    TpDecoder decoder = model.load(rank, settings_for(rank, model));
    if (!max_context_ && decoder.context() < model.spec.context) {
      print_log(fmt::format("note: memory limits the context to {} of the model's {} tokens\n",
                            decoder.context(), model.spec.context));
    }
    Engine engine(decoder, served.tokenizer);
    const std::jthread watcher = drain_on_sigterm(engine, server);
    cores.use_all();
    server.serve(engine, served, [&] {
      cores.use_first();
      print_log(fmt::format("serving {} at {} ({})\n", served.name, server.url(),
                            describe_job(rank, model.format)));
    });
  }

  ServerSettings server_settings() const {
    ServerSettings settings = server_;
    settings.log = print_log;
    const char* inherited = std::getenv("SHARDLM_API_KEY");
    settings.api_key = api_key_.value_or(inherited != nullptr ? inherited : "");
    return settings;
  }

  DecoderSettings settings_for(const Rank& rank, const OpenedModel& model) const {
    DecoderSettings settings = model.settings_for(rank);
    settings.max_context = max_context_;
    const int64_t context = max_context_.value_or(model.spec.context);
    const int64_t kept_pages = divide_up(std::max(context, kept_tokens), page_tokens);
    settings.kv = {
        .least_tokens = max_context_.value_or(std::min(context, least_context)),
        .most_pages = (settings.limits.sequences * divide_up(context, page_tokens)) + kept_pages,
        .saved_prefixes = kept_prefixes};
    if (rank.device.is_host()) settings.kv.idle_pages = kept_pages;
    if (kv_memory_mb_) settings.kv.exactly = cache_in_kv_memory(model.spec, settings);
    return settings;
  }

  CacheSize cache_in_kv_memory(const ModelSpec& spec, DecoderSettings settings) const {
    CacheCost cost;
    for (int rank = 0; rank < std::ssize(settings.shares); ++rank) {
      cost += cache_cost(lay_out_weights(spec, settings.format, settings.partition(rank)));
    }
    settings.kv.least_tokens = max_context_.value_or(page_tokens);
    settings.kv.saved_prefixes = max_kv_pages;
    // Pages that no layer stores anything in would be without end.
    if (cost.page_bytes > 0) settings.kv.most_pages = max_kv_pages;
    const auto bytes = static_cast<int64_t>(*kv_memory_mb_ * mebibyte);
    const CacheSize size = largest_cache(cost, settings.cache_range(spec), bytes);
    if (cost.bytes(size) > bytes) {
      throw InputError("--kv-memory {} is too little for {} tokens, which take {} MiB",
                       *kv_memory_mb_, settings.kv.least_tokens,
                       divide_up(cost.bytes(size), mebibyte));
    }
    return size;
  }

  ModelFlags model_flags_;
  std::optional<std::string> chat_template_;
  std::optional<std::string> name_;
  ServerSettings server_;
  std::optional<std::string> api_key_;
  std::optional<int64_t> max_context_;
  std::optional<double> kv_memory_mb_;
};

}  // namespace

std::unique_ptr<Command> serve_command() {
  return std::make_unique<ServeCommand>();
}

}  // namespace shardlm
