#include "comm/link_speed.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/stopwatch.h"

namespace shardlm {
namespace {

constexpr int64_t small_bytes = 64;
constexpr int64_t largest_bytes = 4 * mebibyte;
// A message that takes this long is as good as a larger one.
constexpr double long_message_s = 0.03;

class Exchanger {
 public:
  explicit Exchanger(Communicator& pair) : pair_(pair) {}

  // The time in which each end sends `bytes`. Both get rank 0's figure, and so stop together.
  double seconds_for(int64_t bytes, int repeats) {
    const int64_t words = 2 * bytes / size_of(DType::i32);
    const Tensor both = Tensor::dense(buffer_.data(), DType::i32, 1, words);
    const Split halves = Split::even(words, 2);
    // If one end set out late, they would take turns to wait.
    pair_.barrier();
    const Stopwatch stopwatch;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      pair_.all_gather_columns(both, halves);
    }
    double seconds = stopwatch.seconds() / repeats;
    pair_.broadcast(std::as_writable_bytes(std::span(&seconds, 1)), 0);
    return seconds;
  }

  double median_seconds_for(int64_t bytes, int repeats, double patience_s) {
    std::vector<double> times;
    for (double spent_s = 0; times.size() < 3 || (spent_s < patience_s && times.size() < 25);) {
      spent_s += repeats * times.emplace_back(seconds_for(bytes, repeats));
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

 private:
  Communicator& pair_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(2 * largest_bytes);
};

}  // namespace

LinkSpeed time_link(Communicator& pair) {
  invariant(pair.size() == 2, "a link has two ends");
  Exchanger exchanger(pair);
  const double latency_s = exchanger.median_seconds_for(small_bytes, 16, 0.1);
  // Growing messages also open TCP's window. One slow try may be a hiccup.
  int64_t bytes = largest_bytes / 64;
  for (int slow_tries = 0; slow_tries < 2 && bytes < largest_bytes;) {
    const bool is_slow = exchanger.seconds_for(bytes, 1) > long_message_s + (4 * latency_s);
    slow_tries = is_slow ? slow_tries + 1 : 0;
    if (!is_slow) bytes *= 2;
  }
  return {latency_s, static_cast<double>(bytes) / exchanger.median_seconds_for(bytes, 2, 0.2)};
}

}  // namespace shardlm
