// A guess at a sequence's next token, and how likely such guesses have proved.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <map>
#include <utility>

namespace shardlm {

enum class Drafter { lookup, network, grammar };

struct Guess {
  int32_t token = 0;
  Drafter drafter = Drafter::lookup;
  // The drafter's number for guesses with this much evidence.
  int kind = 0;
  // That it is right, if all before it are: as the drafter usually finds, and as measured here.
  double usual_chance = 0;
  double chance = 0;
};

// An online logistic regression. It corrects the usual odds for each kind of guess, and more
// quickly for each reply, as an edit repeats far more than an essay does.
class Acceptance {
 public:
  using ReplyBias = std::array<double, 3>;

  Guess rate(Guess guess, const ReplyBias& reply) {
    const double bias = bias_of(guess) + reply.at(static_cast<size_t>(guess.drafter));
    const double odds = guess.usual_chance / (1 - guess.usual_chance) * std::exp(bias);
    guess.chance = odds / (1 + odds);
    return guess;
  }

  void learn(const Guess& guess, bool was_right, ReplyBias& reply) {
    const double surprise = (was_right ? 1 : 0) - guess.chance;
    bias_of(guess) += 0.03 * surprise;
    reply.at(static_cast<size_t>(guess.drafter)) += 0.15 * surprise;
  }

 private:
  double& bias_of(const Guess& guess) { return biases_[{guess.drafter, guess.kind}]; }

  std::map<std::pair<Drafter, int>, double> biases_;
};

}  // namespace shardlm
