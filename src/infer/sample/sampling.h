// Chooses a token from logits, with transformers' samplers in transformers' order.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace shardlm {

// The logit of a token that cannot be chosen.
inline constexpr float ruled_out = -std::numeric_limits<float>::infinity();

struct LogitBias {
  int32_t id = 0;
  float bias = 0;
};

// The defaults are greedy, with every filter and penalty off.
struct Sampling {
  float temperature = 0;
  int64_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  // Divides the positive logits, and multiplies the negative, of tokens in the prompt or reply.
  float repetition_penalty = 1;
  // Subtracted from the logits of the reply's tokens: once, and for each time they occur.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  // Added to the logits before anything else.
  std::vector<LogitBias> logit_bias;
  uint64_t seed = 0;
  // Tells apart several replies with one seed.
  int64_t choice = 0;
};

struct Candidate {
  int32_t id = 0;
  // A logit. keep_likely() turns it into a weight in proportion to the token's probability.
  float score = 0;
};

bool has_penalty(const Sampling& sampling);
// For a token that is in the sequence, and so often in its reply.
float penalized(const Sampling& sampling, float logit, int32_t in_reply);

// How many of the largest logits decide the choice, or 0 if it takes them all.
int64_t deciding_candidates(const Sampling& sampling);

// Applies temperature, top-k, top-p and min-p, and returns the candidates that remain, with their
// weights. Of equal logits the lowest id ranks first.
std::span<Candidate> keep_likely(const Sampling& sampling, std::span<Candidate> candidates);

// A standard exponential number for each token, which depends on the seed, choice and position
// alone. The token with the most weight for its noise is a fair sample (the Gumbel-max trick), and
// a draft model that has the same noise tends to pick the same one.
class Noise {
 public:
  static constexpr int64_t block_size = 128;

  Noise(const Sampling& sampling, int64_t position);

  double of(int32_t id) const;
  // The least in a block of ids. It is drawn first, so that most blocks need no closer look.
  double least_in(int64_t block) const;

 private:
  uint64_t bits_for(int64_t index) const;

  uint64_t stream_;
};

int32_t draw(std::span<const Candidate> weighted, const Noise& noise);

// The steps of keep_likely().

// Turns logits into weights, of which the best logit's is 1.
void weigh(std::span<Candidate> candidates, float best, float temperature);
double total_weight(std::span<const Candidate> weighted);
// Keeps their order.
std::span<Candidate> drop_below(std::span<Candidate> weighted, double weight);
// The fewest that together have this weight, and at least one, the heaviest first.
std::span<Candidate> heaviest(std::span<Candidate> weighted, double weight);

}  // namespace shardlm
