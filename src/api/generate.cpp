#include <shardlm/generate.h>

#include <algorithm>
#include <array>
#include <exception>
#include <tuple>

#include "api/batch.h"
#include "api/boundary.h"
#include "comm/exchange.h"
#include "runtime/drafting.h"
#include "runtime/generation.h"
#include "text/chat/chat_writer.h"

namespace shardlm::v1 {
namespace {

constexpr std::array kv_types{shardlm::KvType::f32, shardlm::KvType::bf16, shardlm::KvType::q8};

ModelSettings model_settings(const DecoderSettings& settings) {
  if (settings.model.empty() && settings.adapter.empty()) {
    throw shardlm::InputError("model is empty; name a folder or a hub id");
  }
  ModelSettings model;
  if (!settings.model.empty()) model.name = settings.model;
  if (settings.weights) model.weights = choose("weights", *settings.weights, public_formats);
  if (!settings.adapter.empty()) model.adapter = settings.adapter;
  if (!settings.weight_cache.empty()) model.weight_cache = settings.weight_cache;
  if (settings.kv) model.kv = choose("kv", *settings.kv, kv_types);
  model.draft = settings.draft;
  model.context = settings.max_context;
  return model;
}

shardlm::DecoderSettings decoder_settings(const DecoderSettings& settings, const OpenedModel& model,
                                          const Rank& rank) {
  const int64_t context = settings.max_context.value_or(model.spec.context);
  check_range("stages", settings.stages, 1, rank.communicator.size());
  check_range("max_batch_size", settings.max_batch_size, 1, 4096);
  check_range("max_context", context, 2, model.spec.context);

  shardlm::DecoderSettings engine = model.settings_for(rank);
  engine.stages = settings.stages;
  engine.max_context = context;
  engine.limits.sequences = settings.max_batch_size;
  engine.limits.tokens = std::max(engine.limits.tokens, engine.limits.sequences);
  const int64_t context_pages = divide_up(context, page_tokens);
  engine.kv = {.least_tokens = settings.max_context.value_or(2),
               .most_pages = engine.limits.sequences * context_pages,
               .idle_pages = context_pages,
               .saved_prefixes = conversation_prefixes};
  return engine;
}

// Collective. Also opens the `model`.
shardlm::TpDecoder load(const DecoderSettings& settings, const Rank& rank, OpenedModel& model) {
  shardlm::DecoderSettings engine;
  agree_after_download(rank.communicator, [&] {
    model = model_settings(settings).open(rank.console, rank.device.is_host());
    engine = decoder_settings(settings, model, rank);
  });
  // The decoder compares the other settings, and the models.
  check_same_settings(rank.communicator,
                      fmt::format("max_context {}", settings.max_context.value_or(0)));
  return model.load(rank, engine);
}

struct LoadedModel {
  LoadedModel(Communicator& communicator, const DecoderSettings& settings, OpenedModel model = {})
      : opened(open_rank(communicator, settings.ranks)),
        decoder(load(settings, opened.rank, model)),
        text(model.text) {
    agree(communicator, [&] { speculator = load_speculator(model, decoder); });
  }

  // Read when they are first needed, as token ids need neither.
  const Tokenizer& tokenizer() {
    if (!read_tokenizer) read_tokenizer = text.open_tokenizer();
    return *read_tokenizer;
  }

  const ChatTemplate& chat_template() {
    if (!read_template) read_template = text.open_template();
    return *read_template;
  }

  OpenedRank opened;
  shardlm::TpDecoder decoder;
  TextFiles text;
  std::unique_ptr<Speculator> speculator;
  Batch batch{decoder};
  std::optional<Tokenizer> read_tokenizer;
  std::optional<ChatTemplate> read_template;
};

std::vector<Request> make_requests(LoadedModel& model, const std::vector<TokenIds>& prompts,
                                   const GenerateSettings& settings,
                                   const std::optional<Tokenizer>& tokenizer) {
  check_range("max_tokens", settings.max_tokens.value_or(1), 1, 2e9);
  Request common{.sampling = for_engine(settings.sampling),
                 .max_tokens = settings.max_tokens,
                 .stop_strings = settings.stop};
  if (!settings.ignore_eos) stop_at_eos(common, read_reply_defaults(model.text, tokenizer));

  std::vector<Request> requests(prompts.size(), common);
  for (size_t index = 0; index < prompts.size(); ++index) {
    requests[index].prompt = prompts[index];
    check_request(requests[index], model.decoder.spec().vocabulary, model.decoder.context());
  }
  return requests;
}

// On rank 0. The first failure ends all requests, and is kept until the other ranks can hear of it.
std::vector<Completion> run_requests(Generator& generator, std::vector<Request> requests,
                                     const GenerateSettings& settings,
                                     std::exception_ptr& failure) {
  std::vector<Completion> completions(requests.size());
  const auto on_token = [&](size_t request, const ScoredToken& /*token*/, std::string_view text) {
    if (!settings.on_text || text.empty() || failure) return;
    try {
      call_back("on_text", [&] { settings.on_text(request, text); });
    } catch (const AgreedFailure&) {
      failure = std::current_exception();
    }
  };
  const auto on_finish = [&](size_t request, shardlm::Completion done) {
    const bool has_stopped = done.finish_reason == shardlm::FinishReason::stop;
    completions[request] = {
        std::move(done.tokens), std::move(done.logprobs),
        std::move(done.text),   has_stopped ? FinishReason::stop : FinishReason::length,
        done.drafted,           done.accepted};
  };
  const auto on_error = [&](size_t /*request*/, const std::string& message) {
    failure = std::make_exception_ptr(shardlm::InputError(message));
  };
  const Listener listener{.on_token = on_token, .on_finish = on_finish, .on_error = on_error};
  std::vector<RequestId> ids;
  ids.reserve(requests.size());
  for (Request& request : requests) {
    ids.push_back(generator.start(std::move(request), listener, ids.size()));
  }
  while (!generator.is_idle() && !failure) {
    generator.step();
  }
  for (const RequestId id : ids) {
    generator.cancel(id);
  }
  return completions;
}

void share(Communicator& communicator, std::vector<Completion>& completions) {
  size_t count = completions.size();
  broadcast_value(communicator, count, 0);
  completions.resize(count);
  for (Completion& completion : completions) {
    broadcast_sequence(communicator, completion.token_ids, 0);
    broadcast_sequence(communicator, completion.logprobs, 0);
    broadcast_sequence(communicator, completion.text, 0);
    broadcast_value(communicator, completion.finish_reason, 0);
    broadcast_value(communicator, completion.drafted, 0);
    broadcast_value(communicator, completion.accepted, 0);
  }
}

// Collective. Runs the prompts to their end, and gives every rank the results. The decoder must
// have no sequences, and has none afterwards.
std::vector<Completion> complete(LoadedModel& model, const std::vector<TokenIds>& prompts,
                                 const GenerateSettings& settings) {
  shardlm::TpDecoder& decoder = model.decoder;
  Communicator& communicator = decoder.communicator();
  std::vector<Request> requests;
  std::optional<Tokenizer> tokenizer;
  agree(communicator, [&] {
    if (communicator.rank() != 0) return;
    const bool needs_text = !settings.stop.empty() || settings.on_text;
    if (needs_text || has_tokenizer(model.text.tokenizer_folder)) {
      tokenizer = model.tokenizer();
    }
    requests = make_requests(model, prompts, settings, tokenizer);
  });

  std::vector<Completion> completions;
  std::exception_ptr failure;
  decoder.lead([&] {
    Generator generator(decoder, tokenizer, model.speculator.get());
    completions = run_requests(generator, std::move(requests), settings, failure);
    decoder.abandon_steps();
  });
  agree(communicator, [&] {
    if (failure) std::rethrow_exception(failure);
  });
  share(communicator, completions);
  return completions;
}

template <class Call>
auto alone(const Call& call) {
  try {
    return call();
  } catch (...) {
    std::rethrow_exception(public_error(nullptr));
  }
}

}  // namespace

struct TpDecoder::State {
  std::unique_ptr<Communicator> ranks;
  std::optional<LoadedModel> model;
  // Where placement put the calling thread, which goes there again for each call.
  std::optional<ThreadBinding> binding;
  bool has_failed = false;

  bool is_in_step() const { return !has_failed && is_mpi_running(); }

  template <class Call>
  auto together(const Call& call) {
    try {
      if (!is_in_step()) throw std::runtime_error("this decoder has failed, or MPI has ended");
      const BorrowedThread thread(binding.has_value());
      if (binding) binding->apply();
      return call();
    } catch (...) {
      has_failed = !is_shared_error(ranks.get());
      std::rethrow_exception(public_error(ranks.get()));
    }
  }
};

TpDecoder::TpDecoder(MPI_Comm communicator, const DecoderSettings& settings)
    : state_(std::make_unique<State>()) {
  try {
    state_->ranks = join(communicator, settings.ranks);
    const BorrowedThread thread(settings.ranks.place);
    state_->model.emplace(*state_->ranks, settings);
    if (settings.ranks.place) state_->binding.emplace();
  } catch (...) {
    const std::exception_ptr error = public_error(state_->ranks.get());
    if (is_shared_error(state_->ranks.get())) state_.reset();
    std::rethrow_exception(error);
  }
}

TpDecoder::~TpDecoder() {
  // Freeing what the ranks share takes all of them, and MPI. Without those the job is ending
  // anyway.
  if (!state_->is_in_step()) std::ignore = state_.release();
}

TokenIds TpDecoder::encode(std::string_view text) const {
  return alone([&] { return state_->model->tokenizer().encode(text, true); });
}

TokenIds TpDecoder::encode_chat(const std::vector<Message>& messages) const {
  return alone([&] {
    std::vector<ChatMessage> chat;
    chat.reserve(messages.size());
    for (const Message& message : messages) {
      chat.push_back({message.role, message.content});
    }
    LoadedModel& model = *state_->model;
    const GuardedText prompt = ChatWriter(model.tokenizer(), model.chat_template())
                                   .write(std::span<const ChatMessage>(chat));
    return model.tokenizer().encode(prompt.text, /*add_special_tokens=*/false, prompt.literal);
  });
}

std::string TpDecoder::decode(const TokenIds& ids) const {
  return alone([&] { return state_->model->tokenizer().decode(ids); });
}

GenerateSettings TpDecoder::model_defaults() const {
  return alone([&] {
    // generate() adds the ends of a reply itself.
    const Request request = ReplySettings{.ignore_eos = true}.defaults_for(
        state_->model->text, std::nullopt, state_->model->opened.rank.console);
    const shardlm::Sampling& sampling = request.sampling;
    return GenerateSettings{
        .max_tokens = request.max_tokens,
        .sampling = {sampling.temperature, static_cast<int>(sampling.top_k), sampling.top_p,
                     sampling.min_p, sampling.repetition_penalty},
        .stop = request.stop_strings};
  });
}

std::vector<Completion> TpDecoder::generate(const std::vector<TokenIds>& prompts,
                                            const GenerateSettings& settings) {
  return state_->together([&] {
    state_->model->batch.clear();
    return complete(*state_->model, prompts, settings);
  });
}

void TpDecoder::set_prompts(const std::vector<TokenIds>& prompts) {
  state_->together([&] { state_->model->batch.set_prompts(prompts); });
}

void TpDecoder::forward_context() {
  state_->together([&] { state_->model->batch.forward_context(); });
}

void TpDecoder::forward_generate() {
  state_->together([&] { state_->model->batch.forward_generate(); });
}

void TpDecoder::reset_generate_progress() {
  state_->together([&] { state_->model->batch.reset(); });
}

void TpDecoder::sync() {
  state_->together([&] { state_->model->decoder.sync(); });
}

TokenIds LogitProcessor::forward() {
  TpDecoder::State& state = *decoder_->state_;
  return state.together([&] { return state.model->batch.sample(sampling_); });
}

}  // namespace shardlm::v1
