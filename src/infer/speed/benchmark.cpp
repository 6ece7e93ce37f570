#include "infer/speed/benchmark.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "comm/exchange.h"
#include "infer/sample/logit_processor.h"

namespace shardlm {
namespace {

double sum(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

struct Phase {
  std::vector<double> seconds;
  Traffic traffic;
};

// Syncs the queue before each look at the clock.
class PhaseTimer {
 public:
  explicit PhaseTimer(TpDecoder& decoder) : decoder_(decoder) {
    Phase before;
    lap(before);
  }

  void lap(Phase& phase) {
    decoder_.queue().sync();
    phase.seconds.push_back(stopwatch_.lap());
    const Traffic traffic = decoder_.traffic();
    phase.traffic = phase.traffic + (traffic - std::exchange(traffic_at_start_, traffic));
  }

 private:
  TpDecoder& decoder_;
  Stopwatch stopwatch_;
  Traffic traffic_at_start_;
};

struct Timings {
  Phase context;
  // One entry for each step.
  Phase generation;
};

std::vector<SequenceId> add_random_prompts(TpDecoder& decoder, LogitProcessor& logits,
                                           int64_t batch_size, int64_t length) {
  if (decoder.communicator().rank() != 0) return {};
  std::mt19937 random(batch_size);
  std::vector<int32_t> prompt(length);
  std::vector<SequenceId> sequences(batch_size);
  for (SequenceId& sequence : sequences) {
    std::ranges::generate(prompt, [&] { return random() % decoder.spec().vocabulary; });
    sequence = decoder.scheduler().add(prompt);
    logits.set_rules(sequence, {});
  }
  return sequences;
}

void sample(LogitProcessor& logits) {
  logits.forward([](const Choice& choice) {
    if (choice.fault) throw InputError(*choice.fault);
  });
}

void generate_once(TpDecoder& decoder, LogitProcessor& logits, int64_t output_length,
                   Timings& timings) {
  decoder.reset_generate_progress();
  decoder.sync();
  PhaseTimer timer(decoder);
  decoder.forward_context();
  sample(logits);
  timer.lap(timings.context);
  for (int64_t produced = 1; produced < output_length; ++produced) {
    decoder.forward_generate();
    sample(logits);
    timer.lap(timings.generation);
  }
}

CommunicationCost cost_of(Communicator& communicator, const Phase& phase, int64_t tokens) {
  const auto mean = [&](double own) {
    return sum(all_gather_values(communicator, own)) / communicator.size();
  };
  const auto for_each_token = [&](auto own) {
    return mean(static_cast<double>(own)) / static_cast<double>(tokens);
  };
  return {.share = mean(phase.traffic.seconds / sum(phase.seconds)),
          .calls = for_each_token(phase.traffic.calls),
          .received_bytes = for_each_token(phase.traffic.received_bytes),
          .wait_ms = for_each_token(1000 * phase.traffic.seconds)};
}

BenchmarkResult summarize(Communicator& communicator, const BenchmarkSettings& settings,
                          int64_t batch_size, const Timings& timings) {
  const int64_t steps = settings.output_length - 1;
  const int64_t replies = settings.iterations * batch_size;
  std::vector<double> generation_seconds(settings.iterations);
  for (int64_t iteration = 0; iteration < settings.iterations; ++iteration) {
    generation_seconds[iteration] =
        sum(std::span(timings.generation.seconds).subspan(iteration * steps, steps));
  }
  const double context_seconds = quantile(timings.context.seconds, 0.5);
  return {
      .batch_size = batch_size,
      .first_token_ms = 1000 * context_seconds,
      .token_median_ms = 1000 * quantile(timings.generation.seconds, 0.5),
      .token_p95_ms = 1000 * quantile(timings.generation.seconds, 0.95),
      .context_tokens_per_s =
          static_cast<double>(batch_size * settings.input_length) / context_seconds,
      .generate_tokens_per_s =
          static_cast<double>(batch_size * steps) / quantile(generation_seconds, 0.5),
      .context_communication =
          cost_of(communicator, timings.context, replies * settings.input_length),
      .generate_communication = cost_of(communicator, timings.generation, replies * steps),
      .peak_resident_bytes = all_gather_values(communicator, peak_resident_bytes()),
  };
}

}  // namespace

void make_room_for(const BenchmarkSettings& benchmark, DecoderSettings& decoder) {
  const int64_t batch_size = std::ranges::max(benchmark.batch_sizes);
  decoder.limits = {.tokens = std::max(decoder.limits.tokens, batch_size), .sequences = batch_size};
  decoder.kv = demand_of_batch(batch_size, benchmark.input_length + benchmark.output_length);
}

BenchmarkResult run_benchmark(TpDecoder& decoder, const BenchmarkSettings& settings,
                              int64_t batch_size) {
  LogitProcessor logits(decoder);
  const auto sequences = add_random_prompts(decoder, logits, batch_size, settings.input_length);
  Timings warm_up;
  Timings timings;
  for (int64_t iteration = -settings.warm_up; iteration < settings.iterations; ++iteration) {
    generate_once(decoder, logits, settings.output_length, iteration < 0 ? warm_up : timings);
  }
  decoder.sync();
  for (const SequenceId sequence : sequences) {
    decoder.scheduler().remove(sequence);
  }
  return summarize(decoder.communicator(), settings, batch_size, timings);
}

double quantile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  const double place = fraction * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)],
                   place - std::floor(place));
}

}  // namespace shardlm
