#include "infer/speculate/speculator.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace shardlm {
namespace {

constexpr double usual_network_chance = 0.7;
// No step is so cheap that a less likely token would pay.
constexpr double least_chance = 0.03;
// Of a step's time, what may go to guesses that promise nothing.
constexpr double idle_share = 0.01;
// So much of a prompt's end is kept with its reply, to find how replies start.
constexpr int64_t lead_in_tokens = 4;

}  // namespace

Speculator::Speculator(TpDecoder& decoder, std::unique_ptr<DraftNetwork> network,
                       std::optional<int64_t> fixed_length)
    : decoder_(decoder),
      network_(std::move(network)),
      fixed_length_(fixed_length),
      model_costs_(decoder.device().is_host()),
      network_costs_(decoder.device().is_host()),
      network_chance_(usual_network_chance) {
  if (!decoder.device().is_host()) decoder.scheduler().confine_drafts();
}

void Speculator::begin(SequenceId id, const Request& request, int64_t max_tokens) {
  // The first token comes with the prompt, and the last is never read.
  if (max_tokens <= 2) return;
  drafters_.try_emplace(id, request, max_tokens, decoder_.spec().vocabulary, history_, acceptance_);
}

void Speculator::follow(SequenceId id, int32_t token) {
  const auto entry = drafters_.find(id);
  if (entry == drafters_.end()) return;
  // A GPU's batches get no drafts, and should not pay for them.
  const bool may_draft = decoder_.scheduler().allows_drafts();
  entry->second.follow(token, /*tries_lookup=*/may_draft);
  if (may_draft) followed_.insert(id);
}

void Speculator::end(SequenceId id) {
  if (network_) network_->forget(id);
  if (drafters_.erase(id) == 0) return;
  followed_.erase(id);
  const Sequence& sequence = decoder_.scheduler().sequence(id);
  const int64_t start = std::max<int64_t>(0, sequence.prompt_length - lead_in_tokens);
  history_.add(sequence.owner.cache_salt, std::span(sequence.tokens).subspan(start));
}

void Speculator::draft() {
  const std::optional<StepRecord> step = decoder_.take_ended_step();
  if (!step) return;
  const double step_s = step->since_start.seconds();
  // On a GPU a batch never has drafts, and costs more than a draft of its size.
  const bool is_typical = decoder_.device().is_host() || step->runs.size() == 1;
  if (!step->reads_prompt && is_typical) model_costs_.record(step->tokens, step_s);
  Stopwatch stopwatch;
  find_ready();
  const double finding_s = stopwatch.lap();
  spent_s_ = 0;
  if (network_) draft_with_network(*step);
  if (ready_.empty()) {
    debt_s_ = std::max(0.0, debt_s_ - (step_s * idle_share));
    return;
  }
  stopwatch.lap();
  for (const Reply& reply : ready_) {
    while (can_extend(reply) && reply.drafter->free_guess()) {
      reply.drafter->extend(*reply.drafter->free_guess());
    }
  }
  const double worth_s = step_s * (idle_share + (propose() / 2));
  debt_s_ = std::max(0.0, debt_s_ + finding_s + stopwatch.lap() - worth_s);
}

void Speculator::find_ready() {
  ready_.clear();
  const Scheduler& scheduler = decoder_.scheduler();
  // Beside a prompt, a draft would cost as much as the tokens that it stands for. And looking
  // ahead in a large grammar may cost more than it finds.
  if (!fixed_length_ && (scheduler.is_reading_prompt() || debt_s_ > 0)) followed_.clear();
  for (const SequenceId id : std::exchange(followed_, {})) {
    const Sequence& sequence = scheduler.sequence(id);
    const int64_t room = scheduler.draft_room(sequence);
    // With no pages, it gave them up while its step was under way.
    if (room == 0 || sequence.pages.empty()) continue;
    ready_.push_back({id, &drafters_.at(id)});
    ready_.back().drafter->start_draft(room);
  }
}

bool Speculator::can_extend(const Reply& reply) const {
  const ReplyDrafter& drafter = *reply.drafter;
  return drafter.can_extend() && (fixed_length_ ? std::ssize(drafter.draft()) < *fixed_length_
                                                : drafter.last_chance() > least_chance);
}

void Speculator::draft_with_network(const StepRecord& step) {
  // A network that has fallen out of use gets another try in time.
  network_chance_ += 0.003 * (usual_network_chance - network_chance_);
  std::vector<Reply> asking = worth_asking(ready_);
  for (bool is_first = true; is_first || !asking.empty(); is_first = false) {
    std::vector<DraftQuery> queries;
    int64_t candidates = 1;
    for (const auto& [id, drafter] : asking) {
      queries.push_back({id, drafter->draft()});
      candidates = std::max(candidates, drafter->candidates());
    }
    const Stopwatch stopwatch;
    DraftNetwork::Answer answer = is_first ? network_->start(step, queries, candidates)
                                           : network_->extend(queries, candidates);
    if (asking.empty()) return;
    // Reading a prompt, or catching up with a reply, is no measure of a step.
    if (answer.tokens > 0 && answer.tokens <= 4 * std::ssize(asking)) {
      network_costs_.record(std::ssize(asking), stopwatch.seconds());
    }
    spent_s_ += network_costs_.seconds(std::ssize(asking));

    std::vector<Reply> answered;
    for (size_t index = 0; index < asking.size(); ++index) {
      ReplyDrafter& drafter = *asking[index].drafter;
      const std::optional<Guess> guess = drafter.guess_from(std::move(answer.forecasts[index]));
      if (!guess) continue;
      network_chance_ += 0.05 * (guess->chance - network_chance_);
      const std::optional<Guess>& free = drafter.free_guess();
      drafter.extend(free && free->chance > guess->chance ? *free : *guess);
      answered.push_back(asking[index]);
    }
    asking = worth_asking(std::move(answered));
  }
}

std::vector<Speculator::Reply> Speculator::worth_asking(std::vector<Reply> replies) const {
  const auto free_chance = [](const Reply& reply) {
    return reply.drafter->free_guess().value_or(Guess{}).chance;
  };
  std::erase_if(replies, [&](const Reply& reply) {
    return !can_extend(reply) || (!fixed_length_ && free_chance(reply) >= network_chance_);
  });
  if (fixed_length_ || replies.empty()) return replies;

  std::vector<double> without = list_chances();
  std::vector<double> with = without;
  for (const Reply& reply : replies) {
    without.push_back(reply.drafter->last_chance() * free_chance(reply));
    with.push_back(reply.drafter->last_chance() * network_chance_);
  }
  const double seconds = network_costs_.seconds(std::ssize(replies));
  if (best_outlook(std::move(with), seconds).tokens_per_s <=
      best_outlook(std::move(without), 0).tokens_per_s) {
    replies.clear();
  }
  return replies;
}

std::vector<double> Speculator::list_chances() const {
  std::vector<double> chances;
  for (const Reply& reply : ready_) {
    std::ranges::copy(reply.drafter->chances(), std::back_inserter(chances));
  }
  return chances;
}

Speculator::Outlook Speculator::best_outlook(std::vector<double> chances,
                                             double more_seconds) const {
  std::ranges::sort(chances, std::greater{});
  const int64_t replies = std::ssize(ready_);
  const int64_t most = std::min(std::ssize(chances), decoder_.limits().logit_rows() - replies);
  Outlook best;
  auto tokens = static_cast<double>(replies);
  for (int64_t drafts = 0; drafts <= most; ++drafts) {
    if (drafts > 0) tokens += chances[drafts - 1];
    const double rate = tokens / (model_costs_.seconds(replies, drafts) + spent_s_ + more_seconds);
    if (rate > best.tokens_per_s) best = {drafts, drafts > 0 ? chances[drafts - 1] : 1, rate};
  }
  return best;
}

// A token is less likely than the one before it, so the likeliest of all start their drafts.
double Speculator::propose() {
  const std::vector<double> chances = list_chances();
  const Outlook outlook = best_outlook(chances, 0);
  int64_t left = fixed_length_ ? std::ssize(chances) : outlook.drafts;
  if (left == 0) return 0;
  const double least = fixed_length_ ? 0 : outlook.least_chance;
  for (const auto& [id, drafter] : ready_) {
    for (size_t index = 0; index < drafter->draft().size(); ++index) {
      if (drafter->chances()[index] < least || left-- <= 0) break;
      decoder_.scheduler().propose(id, drafter->draft()[index]);
    }
  }
  return (outlook.tokens_per_s / best_outlook({}, 0).tokens_per_s) - 1;
}

}  // namespace shardlm
