// What every public call needs: a rank on the caller's communicator, checks of its arguments, and
// errors of the public types.
//
// In shardlm::v1 a bare name is the public type, and shardlm::Name is the engine's. So no file here
// includes shardlm/shardlm.h, which brings the public names into shardlm.
#pragma once

#include <mpi.h>

#include <shardlm/error.h>
#include <shardlm/ranks.h>

#include <array>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "runtime/host_cpus.h"
#include "runtime/rank.h"

namespace shardlm::v1 {

// These two are for a handler. `ranks` made the call that threw; null means this rank alone.

// Whether every rank has the current exception, so that they can still free what they share.
// Otherwise that would wait for ranks that never come.
bool is_shared_error(const Communicator* ranks);

// The current exception as an Error, or as an InputError if it is one and every rank has it.
std::exception_ptr public_error(const Communicator* ranks);

// Runs the caller's code. Whatever it throws becomes an error that the ranks can agree on.
void call_back(std::string_view name, const std::function<void()>& callback);

void check_range(std::string_view name, double value, double least, double most);

// In the order of the public WeightFormat.
constexpr std::array public_formats{shardlm::WeightFormat::f32, shardlm::WeightFormat::bf16,
                                    shardlm::WeightFormat::q8, shardlm::WeightFormat::q4,
                                    shardlm::WeightFormat::q6};

// The engine's value for a public enum's, which lists them in the same order as `choices`.
template <class Enum, class Choices>
auto choose(std::string_view name, Enum value, const Choices& choices) {
  check_range(name, static_cast<int>(value), 0, static_cast<double>(choices.size() - 1));
  return choices[static_cast<size_t>(value)];
}

// Placement binds the caller's own thread. This gives it back as it was, at the end of a call.
class BorrowedThread {
 public:
  explicit BorrowedThread(bool is_placed) {
    if (is_placed) callers_.emplace();
  }
  BorrowedThread(const BorrowedThread&) = delete;
  BorrowedThread& operator=(const BorrowedThread&) = delete;
  ~BorrowedThread() {
    if (callers_) callers_->apply();
  }

 private:
  std::optional<ThreadBinding> callers_;
};

// Throws InputError unless MPI is running and `communicator` is one group of ranks.
std::unique_ptr<Communicator> join(MPI_Comm communicator, const RankSettings& settings);

bool is_mpi_running();

// The rest are collective, and throw on every rank alike.

OpenedRank open_rank(Communicator& communicator, const RankSettings& settings);

// `settings` is a text that names them all. Throws InputError unless it is the same as rank 0's.
void check_same_settings(Communicator& communicator, const std::string& settings);

// As agree(), for work that may download, and so take longer than any deadline.
void agree_after_download(Communicator& communicator, const std::function<void()>& work);

}  // namespace shardlm::v1
