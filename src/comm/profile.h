// Where one rank's time goes: a total for each operation, and the first calls one by one.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>
#include <vector>

namespace shardlm {

// All three are string literals.
struct Operation {
  // Such as "prompt".
  std::string_view phase;
  // Of the model, such as "MLP", or empty.
  std::string_view part;
  std::string_view name;

  auto operator<=>(const Operation&) const = default;
};

struct OperationTotal {
  Operation operation;
  int64_t calls = 0;
  int64_t duration_ns = 0;
};

struct TimedCall {
  // Among the totals.
  int32_t operation = 0;
  // 0 for the thread that computes, and 1 for one that communicates beside it.
  int32_t thread = 0;
  // On the host's steady clock.
  int64_t start_ns = 0;
  int64_t duration_ns = 0;
};

// The name for the computing thread's time in no call, such as sampling or reading a file.
constexpr std::string_view between_calls = "between operations";

// The part for calls beside the computing thread, whose time the others already cover.
constexpr std::string_view overlapped_part = "overlapped";

class Profile {
 public:
  // Times its own life, unless it lies within another Span of its thread.
  class Span {
   public:
    enum class Scope { rank, model_part };

    Span(Profile& profile, std::string_view name, Scope scope);
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

   private:
    Profile& profile_;
    std::string_view name_;
    Scope scope_;
    int32_t thread_;
    bool is_outermost_;
    int64_t start_ns_;
  };

  // The calling thread is the one that computes, and only it may begin phases and parts.
  explicit Profile(int64_t most_calls);

  void begin_phase(std::string_view phase);
  void begin_part(std::string_view part) { part_ = part; }

  // For when no Span is open.
  int64_t start_ns() const { return start_ns_; }
  const std::vector<OperationTotal>& totals() const { return totals_; }
  const std::vector<TimedCall>& calls() const { return calls_; }
  int64_t calls_left_out() const { return calls_left_out_; }

 private:
  void record(std::string_view part, std::string_view name, TimedCall call);
  int32_t add_to_total(const Operation& operation, int64_t duration_ns);

  std::thread::id computing_thread_ = std::this_thread::get_id();
  int64_t most_calls_;
  int64_t start_ns_;
  // For each thread, which alone touches its entry.
  std::vector<int> open_spans_{0, 0};
  std::string_view part_;

  std::mutex mutex_;
  std::string_view phase_ = "start";
  int64_t idle_since_ns_;
  std::map<Operation, int32_t> places_;
  std::vector<OperationTotal> totals_;
  std::vector<TimedCall> calls_;
  int64_t calls_left_out_ = 0;
};

}  // namespace shardlm
