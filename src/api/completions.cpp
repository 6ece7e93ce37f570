#include "api/completions.h"

#include <exception>

#include "api/boundary.h"
#include "comm/exchange.h"
#include "infer/generator.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm::v1 {
namespace {

std::vector<Request> make_requests(LoadedModel& model, const std::vector<TokenIds>& prompts,
                                   const GenerateSettings& settings,
                                   const std::optional<Tokenizer>& tokenizer) {
  check_range("max_tokens", settings.max_tokens.value_or(1), 1, 2e9);
  Request common{.sampling = for_engine(settings.sampling),
                 .max_tokens = settings.max_tokens,
                 .stop_strings = settings.stop};
  if (!settings.ignore_eos) {
    const ReplyDefaults defaults = read_reply_defaults(model.text_files(), tokenizer);
    common.eos_ids = defaults.eos_ids;
    if (defaults.end_of_turn) common.stop_strings.push_back(*defaults.end_of_turn);
  }

  std::vector<Request> requests(prompts.size(), common);
  for (size_t index = 0; index < prompts.size(); ++index) {
    requests[index].prompt = prompts[index];
    check_request(requests[index], model.decoder().spec().vocabulary, model.decoder().context());
  }
  return requests;
}

// On rank 0. The first failure ends all requests, and is kept until the other ranks can hear of it.
class Run {
 public:
  Run(const GenerateSettings& settings, std::vector<Completion>& completions)
      : settings_(settings), completions_(completions) {}

  void finish(Generator& generator, std::vector<Request> requests) {
    const Listener listener{.on_token = std::bind_front(&Run::on_token, this),
                            .on_finish = std::bind_front(&Run::on_finish, this),
                            .on_error = std::bind_front(&Run::on_error, this)};
    completions_.resize(requests.size());
    std::vector<RequestId> ids;
    ids.reserve(requests.size());
    for (Request& request : requests) {
      ids.push_back(generator.start(std::move(request), listener, ids.size()));
    }
    while (!generator.is_idle() && !failure_) {
      generator.step();
    }
    for (const RequestId id : ids) {
      generator.cancel(id);
    }
  }

  void throw_if_failed() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void on_token(size_t request, const ScoredToken& /*token*/, std::string_view text) {
    if (!settings_.on_text || text.empty() || failure_) return;
    try {
      call_back("on_text", [&] { settings_.on_text(request, text); });
    } catch (const AgreedFailure&) {
      failure_ = std::current_exception();
    }
  }

  void on_finish(size_t request, shardlm::Completion done) {
    const bool has_stopped = done.finish_reason == shardlm::FinishReason::stop;
    completions_[request] = {std::move(done.tokens), std::move(done.logprobs), std::move(done.text),
                             has_stopped ? FinishReason::stop : FinishReason::length};
  }

  void on_error(size_t /*request*/, const std::string& message) {
    failure_ = std::make_exception_ptr(shardlm::InputError(message));
  }

  const GenerateSettings& settings_;
  std::vector<Completion>& completions_;
  std::exception_ptr failure_;
};

void share(Communicator& communicator, std::vector<Completion>& completions) {
  size_t count = completions.size();
  broadcast_value(communicator, count, 0);
  completions.resize(count);
  for (Completion& completion : completions) {
    broadcast_sequence(communicator, completion.token_ids, 0);
    broadcast_sequence(communicator, completion.logprobs, 0);
    broadcast_sequence(communicator, completion.text, 0);
    broadcast_value(communicator, completion.finish_reason, 0);
  }
}

}  // namespace

std::vector<Completion> complete(LoadedModel& model, const std::vector<TokenIds>& prompts,
                                 const GenerateSettings& settings) {
  shardlm::TpDecoder& decoder = model.decoder();
  Communicator& communicator = decoder.communicator();
  std::vector<Request> requests;
  std::optional<Tokenizer> tokenizer;
  agree(communicator, [&] {
    if (communicator.rank() != 0) return;
    const bool needs_text = !settings.stop.empty() || settings.on_text;
    if (needs_text || has_tokenizer(model.text_files().tokenizer_folder)) {
      tokenizer = model.tokenizer();
    }
    requests = make_requests(model, prompts, settings, tokenizer);
  });

  std::vector<Completion> completions;
  Run run(settings, completions);
  decoder.lead([&] {
    Generator generator(decoder, tokenizer);
    run.finish(generator, std::move(requests));
    decoder.abandon_steps();
  });
  agree(communicator, [&] { run.throw_if_failed(); });
  share(communicator, completions);
  return completions;
}

}  // namespace shardlm::v1
