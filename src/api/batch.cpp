#include "api/batch.h"

#include <algorithm>
#include <array>

#include "api/boundary.h"
#include "comm/exchange.h"

namespace shardlm::v1 {

shardlm::Sampling for_engine(const Sampling& sampling) {
  check_range("temperature", sampling.temperature, 0, 100);
  check_range("top_k", sampling.top_k, 0, 2e9);
  check_range("top_p", sampling.top_p, 0, 1);
  check_range("min_p", sampling.min_p, 0, 1);
  check_range("repetition_penalty", sampling.repetition_penalty, 0.001, 100);
  return {.temperature = sampling.temperature,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .repetition_penalty = sampling.repetition_penalty,
          .seed = sampling.seed};
}

Batch::Batch(shardlm::TpDecoder& decoder) : decoder_(decoder), logits_(decoder) {}

void Batch::set_prompts(const std::vector<TokenIds>& prompts) {
  Communicator& communicator = decoder_.communicator();
  std::vector<int64_t> lengths;
  agree(communicator, [&] {
    if (communicator.rank() != 0) return;
    check_range("the number of prompts (see max_batch_size)", std::ssize(prompts), 1,
                decoder_.limits().sequences);
    for (const TokenIds& prompt : prompts) {
      check_prompt(prompt, decoder_.spec().vocabulary, decoder_.context());
      lengths.push_back(std::ssize(prompt));
    }
  });
  broadcast_sequence(communicator, lengths, 0);
  check_room(lengths, 0);

  clear();
  for (size_t index = 0; communicator.rank() == 0 && index < prompts.size(); ++index) {
    sequences_.push_back(decoder_.scheduler().add(prompts[index]));
  }
  prompt_lengths_ = std::move(lengths);
  next_ = Next::forward_context;
}

void Batch::clear() {
  // This drops logits that were never sampled, too.
  if (!prompt_lengths_.empty()) reset();
  for (const SequenceId sequence : sequences_) {
    logits_.forget(sequence);
    decoder_.scheduler().remove(sequence);
  }
  sequences_.clear();
  prompt_lengths_.clear();
  next_ = Next::set_prompts;
}

void Batch::reset() {
  decoder_.reset_generate_progress();
  if (next_ == Next::reset) decoder_.scheduler().distrust_unused_pages();
  generated_ = 0;
  next_ = prompt_lengths_.empty() ? Next::set_prompts : Next::forward_context;
}

void Batch::forward_context() {
  expect(Next::forward_context);
  decoder_.forward_context();
  next_ = Next::sample;
}

void Batch::forward_generate() {
  expect(Next::forward_generate);
  check_room(prompt_lengths_, generated_);
  decoder_.forward_generate();
  next_ = Next::sample;
}

TokenIds Batch::sample(const Sampling& sampling) {
  expect(Next::sample);
  Communicator& communicator = decoder_.communicator();
  agree(communicator, [&] {
    for (const SequenceId sequence : sequences_) {
      logits_.set_rules(sequence, {for_engine(sampling)});
    }
  });

  next_ = Next::reset;
  TokenIds tokens(prompt_lengths_.size());
  std::string fault;
  decoder_.lead([&] {
    size_t choices = 0;
    logits_.forward([&](const Choice& choice) {
      ++choices;
      if (choice.fault) fault = *choice.fault;
      tokens[std::ranges::find(sequences_, choice.sequence) - sequences_.begin()] = choice.token.id;
    });
    invariant(choices == tokens.size(), "every sequence of a batch has logits");
  });
  broadcast_sequence(communicator, fault, 0);
  if (!fault.empty()) throw AgreedInputError(fault);
  communicator.broadcast(std::as_writable_bytes(std::span(tokens)), 0);
  ++generated_;
  next_ = Next::forward_generate;
  return tokens;
}

void Batch::expect(Next call) const {
  if (call == next_) return;
  throw AgreedInputError("{} is out of turn: {} comes next", name_of(call), name_of(next_));
}

std::string_view Batch::name_of(Next call) {
  constexpr std::array<std::string_view, 5> names{"set_prompts()", "forward_context()",
                                                  "LogitProcessor::forward()", "forward_generate()",
                                                  "reset_generate_progress()"};
  return names.at(static_cast<size_t>(call));
}

void Batch::check_room(const std::vector<int64_t>& lengths, int64_t generated) const {
  const CacheShape shape = decoder_.cache_shape();
  CacheSize needed{.states = shape.is_recurrent ? std::ssize(lengths) : 0};
  for (const int64_t length : lengths) {
    if (length + generated >= decoder_.context()) {
      throw AgreedInputError("a sequence has filled the context of {} tokens", decoder_.context());
    }
    const int64_t pages = divide_up(length + generated, page_tokens);
    needed.pages += pages;
    if (shape.window) needed.window_pages += std::min(pages, shape.window->pages());
  }
  const CacheSize size = decoder_.cache_size();
  if (needed.states > size.states) {
    throw AgreedInputError("memory holds the recurrent state of {} sequences; use fewer prompts",
                           size.states);
  }
  if (needed.pages > size.pages || needed.window_pages > size.window_pages) {
    throw AgreedInputError(
        "the batch outgrows the {} tokens that memory holds; use fewer prompts",
        (needed.pages > size.pages ? size.pages : size.window_pages) * page_tokens);
  }
}

}  // namespace shardlm::v1
