// Times the two phases of generation on random prompts. It ignores EOS and reuses no prefix.
#pragma once

#include <vector>

#include "infer/tp_decoder.h"

namespace shardlm {

struct BenchmarkSettings {
  std::vector<int64_t> batch_sizes{1};
  int64_t input_length = 512;
  // At least 2: the first token comes from the prompt.
  int64_t output_length = 128;
  int64_t warm_up = 1;
  int64_t iterations = 3;
};

// Means over the ranks and iterations. The time includes waiting for slower ranks, or other stages.
struct CommunicationCost {
  // Of the phase's time.
  double share = 0;
  // A rank's Traffic, for each token.
  double calls = 0;
  double received_bytes = 0;
  double wait_ms = 0;
};

// Medians over the iterations, unless stated.
struct BenchmarkResult {
  int64_t batch_size = 0;
  // Until every sequence has its first token.
  double first_token_ms = 0;
  // Over all the generation steps of all iterations.
  double token_median_ms = 0;
  double token_p95_ms = 0;
  double context_tokens_per_s = 0;
  double generate_tokens_per_s = 0;
  CommunicationCost context_communication;
  CommunicationCost generate_communication;
  // For each rank, since it started.
  std::vector<int64_t> peak_resident_bytes;
};

// Widens the limits and the cache so that the largest batch runs as one.
void make_room_for(const BenchmarkSettings& benchmark, DecoderSettings& decoder);

// Collective. The times are rank 0's.
BenchmarkResult run_benchmark(TpDecoder& decoder, const BenchmarkSettings& settings,
                              int64_t batch_size);

// Interpolates between the two nearest values.
double quantile(std::vector<double> values, double fraction);

}  // namespace shardlm
