#include "infer/speculate/reply_drafter.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace shardlm {
namespace {

// A grammar that is too much work ends its reply when the model gets there, and not sooner.
bool follow_grammar(std::optional<GrammarMatcher>& grammar, int32_t token) {
  try {
    if (grammar) grammar->accept(token);
    return true;
  } catch (const InputError&) {
    grammar.reset();
    return false;
  }
}

}  // namespace

ReplyDrafter::ReplyDrafter(const Request& request, int64_t max_tokens, int64_t vocabulary,
                           const ReplyHistory& history, Acceptance& acceptance)
    : sampling_(request.sampling),
      eos_ids_(request.eos_ids),
      vocabulary_(vocabulary),
      acceptance_(acceptance),
      lookup_(history, request.owner.cache_salt, request.prompt),
      prompt_length_(std::ssize(request.prompt)),
      end_(prompt_length_ + max_tokens) {
  if (request.grammar) grammar_ = *request.grammar;
  for (const LikelyToken& token : request.reply_so_far) {
    follow(token.id, /*tries_lookup=*/false);
  }
}

void ReplyDrafter::follow(int32_t token, bool tries_lookup) {
  if (const auto guess = tries_lookup ? lookup_.guess(lookup_.trail()) : std::nullopt) {
    acceptance_.learn(acceptance_.rate(*guess, bias_), guess->token == token, bias_);
  }
  if (!guesses_.empty()) {
    const Guess guess = guesses_.front();
    if (guess.drafter != Drafter::lookup) acceptance_.learn(guess, guess.token == token, bias_);
    guesses_.erase(guesses_.begin(), guess.token == token ? guesses_.begin() + 1 : guesses_.end());
  }
  lookup_.push(token);
  follow_grammar(grammar_, token);
}

void ReplyDrafter::start_draft(int64_t room) {
  draft_.clear();
  chances_.clear();
  guesses_.clear();
  // A reply's last token is never read.
  room_ = std::min({room, max_draft_tokens, end_ - 1 - std::ssize(lookup_.tokens())});
  trail_ = lookup_.trail();
  scout_ = grammar_;
  find_free_guess();
}

void ReplyDrafter::extend(Guess guess) {
  guesses_.push_back(guess);
  if (std::ranges::count(eos_ids_, guess.token) > 0 || !follow_grammar(scout_, guess.token)) {
    room_ = 0;
  } else {
    draft_.push_back(guess.token);
    chances_.push_back(last_chance() * guess.chance);
    trail_.push(guess.token);
  }
  find_free_guess();
}

bool ReplyDrafter::is_allowed(int32_t token) {
  return token < vocabulary_ && (!scout_ || scout_->allows(token));
}

void ReplyDrafter::find_free_guess() {
  free_guess_.reset();
  if (!can_extend()) return;
  if (const auto guess = lookup_.guess(trail_); guess && is_allowed(guess->token)) {
    free_guess_ = acceptance_.rate(*guess, bias_);
  }
  const auto forced = scout_ ? scout_->forced_token() : std::nullopt;
  if (!forced) return;
  // What lookup finds of fixed text is how it has been spelt before.
  if (free_guess_ && (forced->is_last || free_guess_->token != forced->id)) return;
  free_guess_ = acceptance_.rate({.token = forced->id,
                                  .drafter = Drafter::grammar,
                                  .kind = forced->is_last ? 1 : 0,
                                  .usual_chance = forced->is_last ? 0.6 : 0.9},
                                 bias_);
}

int64_t ReplyDrafter::candidates() const {
  const int64_t deciding = grammar_ ? 0 : deciding_candidates(sampling_);
  return deciding > 0 ? std::min(deciding, max_candidates) : max_candidates;
}

std::optional<Guess> ReplyDrafter::guess_from(Forecast forecast) {
  std::erase_if(forecast.best, [&](const Candidate& each) { return !is_allowed(each.id); });
  std::vector<Candidate> candidates = forecast.best;
  if (has_penalty(sampling_)) counts_.update(lookup_.tokens(), prompt_length_);
  for (auto& [id, logit] : candidates) {
    const auto bias = std::ranges::find(sampling_.logit_bias, id, &LogitBias::id);
    if (bias != sampling_.logit_bias.end()) logit += bias->bias;
    if (const auto* count = counts_.find(id)) logit = penalized(sampling_, logit, count->in_reply);
  }
  std::erase_if(candidates, [](const Candidate& each) { return !std::isfinite(each.score); });
  if (candidates.empty()) return std::nullopt;

  const int64_t position = std::ssize(lookup_.tokens()) + std::ssize(draft_);
  const int32_t token = draw(keep_likely(sampling_, candidates), Noise(sampling_, position));
  const double probability =
      std::exp(std::ranges::find(forecast.best, token, &Candidate::id)->score - forecast.log_sum);
  const bool is_confirmed = free_guess_ && free_guess_->token == token;
  const int level = static_cast<int>(8 * probability);
  return acceptance_.rate(
      {.token = token,
       .drafter = Drafter::network,
       .kind = (4 * level) + (sampling_.temperature > 0 ? 2 : 0) + (is_confirmed ? 1 : 0),
       .usual_chance = 0.3 + (0.66 * probability)},
      bias_);
}

}  // namespace shardlm
