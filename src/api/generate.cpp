#include <shardlm/generate.h>

#include <tuple>

#include "api/batch.h"
#include "api/boundary.h"
#include "api/completions.h"
#include "text/chat/chat_writer.h"

namespace shardlm::v1 {

namespace {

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
  std::optional<Batch> batch;
  bool has_failed = false;

  bool is_in_step() const { return !has_failed && is_mpi_running(); }

  template <class Call>
  auto together(const Call& call) {
    try {
      if (!is_in_step()) throw std::runtime_error("this decoder has failed, or MPI has ended");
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
    state_->model.emplace(*state_->ranks, settings);
    state_->batch.emplace(state_->model->decoder());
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

std::vector<Completion> TpDecoder::generate(const std::vector<TokenIds>& prompts,
                                            const GenerateSettings& settings) {
  return state_->together([&] {
    state_->batch->clear();
    return complete(*state_->model, prompts, settings);
  });
}

void TpDecoder::set_prompts(const std::vector<TokenIds>& prompts) {
  state_->together([&] { state_->batch->set_prompts(prompts); });
}

void TpDecoder::forward_context() {
  state_->together([&] { state_->batch->forward_context(); });
}

void TpDecoder::forward_generate() {
  state_->together([&] { state_->batch->forward_generate(); });
}

void TpDecoder::reset_generate_progress() {
  state_->together([&] { state_->batch->reset(); });
}

void TpDecoder::sync() {
  state_->together([&] { state_->model->decoder().sync(); });
}

TokenIds LogitProcessor::forward() {
  TpDecoder::State& state = *decoder_->state_;
  return state.together([&] { return state.batch->sample(sampling_); });
}

}  // namespace shardlm::v1
