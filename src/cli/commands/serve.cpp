// shardlm serve: the HTTP APIs and a chat page on rank 0, while the others run its steps. Under
// --min-ranks they are in the supervisor.
#include <fmt/format.h>
#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "launch/output.h"
#include "launch/signals.h"
#include "remote/model_files.h"
#include "remote/relay.h"
#include "remote/remote_runner.h"
#include "runtime/drafting.h"
#include "runtime/generation.h"
#include "runtime/host_cpus.h"
#include "serve/engine.h"
#include "serve/local_runner.h"
#include "serve/log_writer.h"
#include "serve/prefixes/store.h"
#include "serve/server.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

constexpr double default_prefix_cache_mb = 16384;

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

// `on_ready` returns the job's description.
void serve_until_drained(Server& server, Runner& runner, std::span<const ServedModel> served,
                         const std::function<std::string()>& on_ready) {
  Engine engine(runner);
  const std::jthread watcher = drain_on_sigterm(engine, server);
  server.serve(engine, served, [&] {
    print_log(
        fmt::format("serving {} at {} ({})\n", served.front().name, server.url(), on_ready()));
  });
}

// A folder's own name may have "=" in it, as in runs/lr=1e-4.
void add_adapter(const std::string& text, ModelSettings& model) {
  const size_t equals = text.find('=');
  std::error_code ignored;
  const bool is_named =
      equals != std::string::npos && !std::filesystem::is_directory(text, ignored);
  if (model.adapter == text) return;
  if (model.adapter || (!is_named && !model.named_adapters.empty())) {
    throw InputError("with several adapters, each needs a name: --adapter NAME=DIR");
  }
  if (!is_named) {
    model.adapter = text;
    return;
  }
  const NamedAdapter adapter{text.substr(0, equals), text.substr(equals + 1)};
  if (adapter.name.empty() || adapter.folder.empty()) {
    throw InputError("--adapter {}: expected DIR, or NAME=DIR", text);
  }
  if (std::ranges::count(model.named_adapters, adapter.name, &NamedAdapter::name) > 0) {
    throw InputError("two adapters have the name {}", adapter.name);
  }
  model.named_adapters.push_back(adapter);
}

// Adapters that bring none share the base's.
Tokenizer tokenizer_for(const TextFiles& files, std::span<const ServedModel> earlier) {
  const auto has_same = [&](const ServedModel& other) {
    return other.text.tokenizer_folder == files.tokenizer_folder &&
           other.text.settings_folder == files.settings_folder;
  };
  const auto found = std::ranges::find_if(earlier, has_same);
  return found != earlier.end() ? found->tokenizer : files.open_tokenizer();
}

class ServeCommand final : public JobCommand {
 public:
  Usage usage() const override {
    return {"serve", "Serve a model over OpenAI's and Anthropic's APIs, with a chat page",
            "shardlm serve --ranks 2 --port 8000"};
  }

  void add_flags(Flags& flags) override {
    add_model_flags(flags, model_, {"--adapter"});
    flags.add_texts({"--adapter", "[NAME=]DIR",
                     "A LoRA adapter; with names, several are served beside their base"},
                    adapters_);
    add_draft_flag(flags, model_);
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
        limits_.max_context, {2, 2e9});
    flags.add_number({"--kv-memory", "MIB", "The KV cache of all ranks (default: as needed)"},
                     limits_.kv_memory_mb, {0.001, 1e9});
    flags.add({"--prefix-cache", "DIR", "Keep read prompts here, so that a restart reuses them"},
              path_setter(prefix_cache_));
    flags.add_number({"--prefix-cache-size", "MIB",
                      fmt::format("The most that those take on the disk (default: {})",
                                  default_prefix_cache_mb)},
                     prefix_cache_mb_, {0.001, 1e9});
    job.add_to(flags);
    job.cut.add_stages_to(flags);
    job.add_min_ranks_to(flags);
  }

  bool saves_on_sigterm() const override { return true; }

  void run(Launcher& launcher) override {
    if (api_key_ && api_key_->empty()) {
      throw InputError("--api-key is empty; give a key, or leave the flag out to ask for none");
    }
    const OpenedModel model = checked(model_settings().open(console()));
    if (chat_template_) model.text.open_template();
    for (const NamedAdapter& adapter : model_settings().named_adapters) {
      if (adapter.name != name_.value_or(model.name)) continue;
      throw InputError("the adapter {} has the base's name; choose another", adapter.name);
    }
    check_prefix_cache(model);
    const Leader lead = [&](LeaderLink& leader) { lead_from_supervisor(leader, model); };
    launcher.run_job(*this, "", lead);
  }

  std::string run_rank(const Rank& rank) override {
    if (link != nullptr) defer_termination();
    const OpenedModel model = checked(model_settings().open(rank));
    if (rank.is_first()) {
      link != nullptr ? relay(rank, model) : lead(rank, model);
      return "";
    }
    // Until rank 0 is ready a SIGTERM ends it, and with it the job.
    defer_termination();
    TpDecoder decoder = load_for_serving(rank, model, limits_);
    while (decoder.step()) {
    }
    return "";
  }

 private:
  ModelSettings model_settings() const {
    ModelSettings settings = model_.with_context(limits_.max_context);
    settings.may_embed = true;
    settings.identifies_weights = prefix_cache_.has_value();
    for (const std::string& adapter : adapters_) {
      add_adapter(adapter, settings);
    }
    return settings;
  }

  void check_prefix_cache(const OpenedModel& model) const {
    if (!prefix_cache_ && prefix_cache_mb_)
      throw InputError("--prefix-cache-size needs --prefix-cache");
    if (!prefix_cache_) return;
    if (model.embedding && needs_every_state(model.embedding->poolings)) {
      throw InputError(
          "--prefix-cache is of no use to {}, whose pooling reads every token of each text",
          model.name);
    }
    if (job.device == DeviceKind::cuda) {
      throw InputError("--prefix-cache is for CPUs, and does not work with --device cuda");
    }
    check_cache_folder("--prefix-cache", *prefix_cache_);
  }

  std::vector<ServedModel> served_models(const OpenedModel& model) const {
    std::vector<ServedModel> served{
        {name_.value_or(model.name), model.text, model.text.open_tokenizer(), model.embedding}};
    for (const auto& [name, folder] : model_settings().named_adapters) {
      const TextFiles files = find_text_files(model.folder, folder, chat_template_);
      served.push_back({name, files, tokenizer_for(files, served), model.embedding});
    }
    return served;
  }

  OpenedModel checked(OpenedModel model) const {
    within_context(model.spec, "--max-context", limits_.max_context, model.spec.context);
    if (chat_template_) model.text.chat_template = *chat_template_;
    return model;
  }

  void lead(const Rank& rank, const OpenedModel& model) const {
    const std::vector<ServedModel> served = served_models(model);
    // The server's threads start out with this one's cores.
    use_all_cores(rank.placement);
    Server server(server_settings());
    warn_if_open(server);
    const auto log = [&server](std::string_view line) { server.log(line); };
    with_runner(rank, model, log, [&](Runner& runner) {
      serve_until_drained(server, runner, served, [&] {
        use_first_core(rank.placement);
        return model.describe_job(rank);
      });
    });
  }

  // The connections and the replies so far are kept here, so that no lost rank takes them along.
  void lead_from_supervisor(LeaderLink& leader, const OpenedModel& model) const {
    Server server(server_settings());
    warn_if_open(server);
    const std::vector<ServedModel> served = served_models(model);
    remote::RemoteRunner runner(leader, remote::Work::server,
                                remote::watch_files(model_settings(), model));
    serve_until_drained(server, runner, served, [&] { return runner.describe_job(); });
  }

  void relay(const Rank& rank, const OpenedModel& model) const {
    remote::check_same_files(*link, model_settings(), model);
    const std::vector<ServedModel> served = served_models(model);
    use_all_cores(rank.placement);
    LogWriter writer(print_log);
    const auto log = [&writer](std::string_view line) { writer.add(line); };
    with_runner(rank, model, log, [&](Runner& runner) {
      remote::relay_requests(*link, rank, runner, served, model.describe_job(rank));
      runner.finish();
    });
  }

  // Loads the model. Threads that `work` starts have all the rank's cores.
  void with_runner(const Rank& rank, const OpenedModel& model,
                   const std::function<void(std::string_view)>& log,
                   const std::function<void(Runner&)>& work) const {
    use_first_core(rank.placement);
    TpDecoder decoder = load_for_serving(rank, model, limits_);
    if (!limits_.max_context) note_short_context(rank, decoder, model.spec.context);
    const std::unique_ptr<Speculator> speculator = load_speculator(model, decoder);
    use_all_cores(rank.placement);
    std::optional<serve::PrefixStore> prefixes;
    if (prefix_cache_) {
      prefixes.emplace(
          decoder, identify_cached_bits(model, decoder),
          serve::PrefixCacheSettings{
              *prefix_cache_,
              static_cast<int64_t>(prefix_cache_mb_.value_or(default_prefix_cache_mb) * mebibyte),
              log});
    }
    // Each request brings its model's tokenizer.
    Generator generator(decoder, std::nullopt, speculator.get());
    serve::LocalRunner runner(generator, {prefixes ? &*prefixes : nullptr, log});
    work(runner);
  }

  void warn_if_open(const Server& server) const {
    if (!server.is_exposed() || !server_settings().api_key.empty()) return;
    print_log(
        "warning: anyone who can reach this machine can use the model; set --api-key or "
        "SHARDLM_API_KEY\n");
  }

  ServerSettings server_settings() const {
    ServerSettings settings = server_;
    settings.log = print_log;
    const char* inherited = std::getenv("SHARDLM_API_KEY");
    settings.api_key = api_key_.value_or(inherited != nullptr ? inherited : "");
    return settings;
  }

  ModelSettings model_;
  std::optional<std::string> chat_template_;
  std::optional<std::string> name_;
  ServerSettings server_;
  std::optional<std::string> api_key_;
  ServingLimits limits_;
  std::vector<std::string> adapters_;
  std::optional<std::filesystem::path> prefix_cache_;
  std::optional<double> prefix_cache_mb_;
};

}  // namespace

std::unique_ptr<Command> serve_command() {
  return std::make_unique<ServeCommand>();
}

}  // namespace shardlm
