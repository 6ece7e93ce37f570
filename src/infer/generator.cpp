#include "infer/generator.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>

#include "base/error.h"
#include "infer/speculate/speculator.h"

namespace shardlm {
namespace {

// A place is often free soon, and taking turns slows every reply and needs more of the cache.
constexpr std::chrono::milliseconds longest_wait_for_place{500};

}  // namespace

void DemandTally::add(const Request& request, int64_t most_needed) {
  const auto length = [&](int64_t reply) {
    return std::min(context_, std::ssize(request.prompt) + reply);
  };
  const int64_t needed = std::min(request.max_tokens.value_or(1), most_needed);
  least_tokens_ = std::max(least_tokens_, length(needed));
  lengths_.insert(length(request.max_tokens.value_or(context_)));
  if (std::ssize(lengths_) > limits_.sequences) lengths_.erase(lengths_.begin());
}

KvDemand DemandTally::demand() const {
  const int64_t sequences = std::max<int64_t>(1, std::ssize(lengths_));
  int64_t pages = 0;
  for (const int64_t length : lengths_)
    pages += divide_up(length, page_tokens);
  return {.least_tokens = least_tokens_,
          .most_pages = pages,
          .idle_pages = divide_up(least_tokens_, page_tokens),
          .most_sequences = sequences,
          // A few starts that the prompts may have in common.
          .saved_prefixes = std::min<int64_t>(4, 2 * (sequences - 1))};
}

Generator::Generator(TpDecoder& decoder, std::optional<Tokenizer> tokenizer, Speculator* speculator)
    : decoder_(decoder),
      logits_(decoder),
      tokenizer_(std::move(tokenizer)),
      speculator_(speculator) {}

RequestId Generator::start(Request request, const Listener& listener, size_t index) {
  const RequestId id = reserve_id();
  start(id, std::move(request), listener, index);
  return id;
}

void Generator::start(RequestId id, Request request, const Listener& listener, size_t index) {
  invariant(tokenizer_ || request.tokenizer || request.stop_strings.empty(),
            "stop strings have a tokenizer");
  const int64_t room = decoder_.context() - std::ssize(request.prompt);
  const int64_t max_tokens = std::min(room, request.max_tokens.value_or(room));
  const std::pair key(request.owner.group, id);
  next_admission_ = Clock::time_point::min();
  waiting_.emplace(key, Job{id, std::move(request), &listener, index, max_tokens});
}

bool Generator::cancel(RequestId id) {
  for (auto first = waiting_.begin(); first != waiting_.end();) {
    const int64_t group = first->first.first;
    if (waiting_.erase({group, id}) > 0) return true;
    first = waiting_.lower_bound({group + 1, 0});
  }
  const auto entry = std::ranges::find(running_, id, [](auto& pair) { return pair.second.id; });
  if (entry == running_.end()) return false;
  remove(entry);
  return true;
}

void Generator::step() {
  if (Clock::now() >= next_admission_) admit_waiting();
  if (running_.empty()) return;
  invariant(decoder_.step(), "a running request has a token to read");
  take_results();
  report_progress();
}

void Generator::report_progress() {
  for (auto& [id, job] : running_) {
    if (!job.listener->on_progress) continue;
    const Sequence& sequence = decoder_.scheduler().sequence(id);
    // One that gave up its room starts again, which is no news until it is further than before.
    if (sequence.cached <= job.read_tokens || sequence.cached >= sequence.prompt_length) continue;
    if (!sequence.reused) continue;
    job.read_tokens = sequence.cached;
    job.listener->on_progress(job.index,
                              {sequence.cached, *sequence.reused, sequence.prompt_length});
  }
}

void Generator::end_steps() {
  while (decoder_.end_step()) {
    take_results();
  }
}

void Generator::take_results() {
  if (decoder_.spec().embeds) return take_hidden_states();
  logits_.forward([this](const Choice& choice) { take(choice); });
  if (speculator_ != nullptr) speculator_->draft();
}

void Generator::generate(std::span<const Request> requests, const Listener& listener) {
  for (const Request& request : requests) {
    check_request(request, decoder_.spec().vocabulary, decoder_.context());
  }
  for (size_t index = 0; index < requests.size(); ++index) {
    start(requests[index], listener, index);
  }
  while (!is_idle()) {
    step();
  }
}

void Generator::finish() {
  // Those of requests that were cancelled.
  end_steps();
  invariant(!decoder_.step(), "no request is left");
}

int64_t Generator::running() const {
  return std::min(std::ssize(running_), decoder_.limits().sequences);
}

// Admits each request that would be far enough ahead in the scheduler's line to get a place, and
// the first of any group that has waited too long, which then takes turns with the others.
void Generator::admit_waiting() {
  next_admission_ = Clock::time_point::max();
  std::map<int64_t, int64_t> group_sizes;
  for (const auto& [sequence, job] : running_)
    ++group_sizes[job.request.owner.group];
  while (!waiting_.empty()) {
    auto next = waiting_.end();
    std::pair<int64_t, RequestId> least(std::numeric_limits<int64_t>::max(), 0);
    for (auto first = waiting_.begin(); first != waiting_.end();) {
      const auto [group, id] = first->first;
      if (const std::pair claim(group_sizes[group], id); claim < least) {
        least = claim;
        next = first;
      }
      first = waiting_.lower_bound({group + 1, 0});
    }
    int64_t ahead = 0;
    for (const auto& [group, size] : group_sizes)
      ahead += std::min(size, least.first + 1);
    if (ahead >= decoder_.limits().sequences) {
      if (least.first == 0) next_admission_ = next->second.arrival + longest_wait_for_place;
      if (Clock::now() < next_admission_) return;
      next_admission_ = Clock::time_point::max();
    }
    ++group_sizes[next->first.first];
    admit(std::move(waiting_.extract(next).mapped()));
  }
}

void Generator::admit(Job job) {
  const Request& request = job.request;
  job.completion.prompt_tokens = std::ssize(request.prompt);
  job.pooler = Pooler(request.poolings);
  const std::optional<Tokenizer>& tokenizer = request.tokenizer ? request.tokenizer : tokenizer_;
  if (tokenizer) {
    job.text.emplace(*tokenizer, request.prompt, request.stop_strings, request.markers,
                     request.form
                         ? *request.form
                         : presumed_form(*tokenizer, request.prompt, request.stop_strings));
  }
  SamplingRules rules{request.sampling, request.top_logprobs};
  if (request.grammar) rules.grammar = *request.grammar;
  if (tokenizer && request.form && request.form->thought_budget) {
    rules.thought_budget.emplace(*tokenizer, *request.form);
  }
  try {
    replay(job, rules);
  } catch (const InputError& error) {
    if (!job.listener->on_error) throw;
    return job.listener->on_error(job.index, error.what());
  }
  const SequenceId sequence =
      decoder_.scheduler().add(request.prompt, request.reads_whole_prompt(), request.owner);
  for (const int32_t token : job.completion.tokens) {
    decoder_.scheduler().append(sequence, token);
  }
  logits_.set_rules(sequence, std::move(rules));
  if (speculator_ != nullptr) speculator_->begin(sequence, request, job.max_tokens);
  running_.emplace(sequence, std::move(job));
}

void Generator::replay(Job& job, SamplingRules& rules) {
  for (const auto& [id, logprob] : job.request.reply_so_far) {
    rules.accept(id);
    job.completion.tokens.push_back(id);
    job.completion.logprobs.push_back(logprob);
    if (job.text) job.completion.text += job.text->push(id);
  }
}

void Generator::take_hidden_states() {
  const std::span<const Prediction> predictions = decoder_.take_predictions();
  if (predictions.empty()) return;
  const Tensor rows = decoder_.hidden_states({0, std::ssize(predictions)});
  std::vector<float> states(rows.rows * rows.columns);
  decoder_.queue().download(rows,
                            Tensor::dense(states.data(), DType::f32, rows.rows, rows.columns));
  decoder_.queue().sync();
  for (int64_t row = 0; row < rows.rows; ++row) {
    const auto [id, position] = predictions[row];
    const auto entry = running_.find(id);
    if (entry == running_.end()) continue;
    Job& job = entry->second;
    const std::span state = std::span(states).subspan(row * rows.columns, rows.columns);
    if (!std::ranges::all_of(state, [](float value) { return std::isfinite(value); })) {
      Choice failed{.sequence = id, .has_finite_logits = false};
      failed.fault = "the model's hidden states are not finite; its weights may be damaged";
      take(failed);
      continue;
    }
    job.pooler.add(state);
    if (position < std::ssize(job.request.prompt)) continue;
    job.completion.embedding = job.pooler.result();
    job.completion.finish_reason = FinishReason::stop;
    take({.sequence = id});
  }
}

void Generator::take(const Choice& choice) {
  if (choice.has_restarted) return speculator_->end(choice.sequence);
  const auto entry = running_.find(choice.sequence);
  Job& job = entry->second;
  const Listener& listener = *job.listener;
  const size_t index = job.index;

  if (choice.fault) {
    remove(entry);
    if (!choice.has_finite_logits) decoder_.scheduler().distrust_unused_pages();
    if (!listener.on_error) throw InputError(*choice.fault);
    listener.on_error(index, *choice.fault);
    return;
  }
  if (choice.is_in_prompt) {
    job.scored_prompt.push_back(choice.token);
    return;
  }
  if (job.completion.tokens.empty()) {
    job.completion.cached_tokens = *decoder_.scheduler().sequence(choice.sequence).reused;
    if (listener.on_read) listener.on_read(index, job.completion.cached_tokens);
    if (job.request.scores_prompt && listener.on_prompt) {
      listener.on_prompt(index, std::move(job.scored_prompt));
    }
  }
  if (speculator_ != nullptr) speculator_->follow(choice.sequence, choice.token.id);
  if (job.max_tokens > 0 && !extend_reply(job, choice)) return;
  listener.on_finish(index, remove(entry).completion);
}

bool Generator::extend_reply(Job& job, const Choice& choice) {
  Completion& completion = job.completion;
  const ScoredToken& token = choice.token;
  completion.tokens.push_back(token.id);
  completion.logprobs.push_back(token.logprob);
  const bool is_eos = std::ranges::count(job.request.eos_ids, token.id) > 0;
  bool stops = is_eos || choice.completes_grammar;
  const bool is_last = stops || std::ssize(completion.tokens) == job.max_tokens;

  std::string text;
  if (job.text) {
    if (!is_eos) text = job.text->push(token.id);
    if (is_last) text += job.text->finish();
    stops = stops || job.text->stopped();
    completion.stop_string = job.text->stop_string();
  }
  completion.text += text;
  if (job.listener->on_token) job.listener->on_token(job.index, token, text);
  if (stops) completion.finish_reason = FinishReason::stop;
  return is_last || stops;
}

Generator::Job Generator::remove(Running::iterator entry) {
  next_admission_ = Clock::time_point::min();
  const Sequence& sequence = decoder_.scheduler().sequence(entry->first);
  entry->second.completion.drafted = sequence.drafted;
  entry->second.completion.accepted = sequence.accepted;
  if (speculator_ != nullptr) speculator_->end(entry->first);
  logits_.forget(entry->first);
  decoder_.scheduler().remove(entry->first);
  return std::move(running_.extract(entry).mapped());
}

}  // namespace shardlm
