#include "comm/exchange.h"

#include <fmt/format.h>
#include <new>
#include <string>

#include "base/host_name.h"

namespace shardlm {
namespace {

// Tensors have no element of one byte, so bytes travel in whole words.
constexpr int64_t word_bytes = size_of(DType::i32);

enum class Outcome { success, bad_input, failure };

}  // namespace

std::vector<std::vector<std::byte>> all_gather_bytes(Communicator& communicator,
                                                     std::span<const std::byte> own) {
  const int ranks = communicator.size();
  std::vector<int64_t> sizes(ranks);
  sizes[communicator.rank()] = std::ssize(own);
  const Split size_words = Split::even(ranks, ranks).scaled(sizeof(int64_t) / word_bytes);
  communicator.all_gather_columns(Tensor::dense(sizes.data(), DType::i32, 1, size_words.total()),
                                  size_words);

  std::vector<int64_t> word_counts(ranks);
  std::ranges::transform(sizes, word_counts.begin(),
                         [](int64_t bytes) { return divide_up(bytes, word_bytes); });
  const Split words = Split::of_sizes(word_counts);
  std::vector<std::byte> joined(words.total() * word_bytes);
  const auto start_of = [&](int rank) {
    return joined.begin() + (words.share(rank).begin * word_bytes);
  };
  std::ranges::copy(own, start_of(communicator.rank()));
  communicator.all_gather_columns(Tensor::dense(joined.data(), DType::i32, 1, words.total()),
                                  words);

  std::vector<std::vector<std::byte>> parts;
  parts.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    parts.emplace_back(start_of(rank), start_of(rank) + sizes[rank]);
  }
  return parts;
}

std::vector<int> ranks_on_own_host(const Communicator& communicator) {
  const int host = communicator.host_of(communicator.rank());
  std::vector<int> ranks;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (communicator.host_of(rank) == host) ranks.push_back(rank);
  }
  return ranks;
}

bool is_on_one_host(const Communicator& communicator) {
  return std::ssize(ranks_on_own_host(communicator)) == communicator.size();
}

int local_rank_of(const Communicator& communicator) {
  const std::vector<int> ranks = ranks_on_own_host(communicator);
  return static_cast<int>(std::ranges::find(ranks, communicator.rank()) - ranks.begin());
}

void wait_for_hosts(Communicator& communicator) {
  if (is_on_one_host(communicator)) return;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (communicator.host_of(rank) == rank) communicator.broadcast_when_ready({}, rank);
  }
}

void agree(Communicator& communicator, const std::function<void()>& work) {
  if (communicator.size() == 1) {
    work();
    return;
  }

  Outcome outcome = Outcome::failure;
  std::string message;
  try {
    work();
    outcome = Outcome::success;
  } catch (const InputError& error) {
    outcome = Outcome::bad_input;
    message = error.what();
    if (const int rank = communicator.rank(); communicator.host_of(rank) != 0) {
      message = fmt::format("rank {} on {}: {}", rank, own_host_name(), message);
    }
  } catch (const std::bad_alloc&) {
    message = "out of memory";
  } catch (const std::exception& error) {
    message = error.what();
  }

  const std::vector<Outcome> outcomes = all_gather_values(communicator, outcome);
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (outcomes[rank] == Outcome::success) continue;
    broadcast_sequence(communicator, message, rank);
    if (outcomes[rank] == Outcome::bad_input) throw AgreedInputError(message);
    throw AgreedFailure(fmt::format("rank {}: {}", rank, message));
  }
}

}  // namespace shardlm
