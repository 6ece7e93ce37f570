// Collectives on ordinary values, and on errors. "Sequence" is a std::string, or a std::vector of
// trivially copyable elements.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "base/error.h"
#include "comm/communicator.h"

namespace shardlm {

template <class Value>
  requires std::is_trivially_copyable_v<Value>
void broadcast_value(Communicator& communicator, Value& value, int root) {
  communicator.broadcast(std::as_writable_bytes(std::span(&value, 1)), root);
}

// Allocates only if the sequence has to grow.
template <class Sequence>
  requires std::is_trivially_copyable_v<typename Sequence::value_type>
void broadcast_sequence(Communicator& communicator, Sequence& sequence, int root) {
  uint64_t size = sequence.size();
  broadcast_value(communicator, size, root);
  sequence.resize(size);
  communicator.broadcast(std::as_writable_bytes(std::span(sequence)), root);
}

// Each rank's bytes, in rank order.
std::vector<std::vector<std::byte>> all_gather_bytes(Communicator& communicator,
                                                     std::span<const std::byte> own);

template <class Sequence>
  requires std::is_trivially_copyable_v<typename Sequence::value_type>
std::vector<Sequence> all_gather_sequences(Communicator& communicator, const Sequence& own) {
  std::vector<Sequence> sequences;
  for (const auto& bytes : all_gather_bytes(communicator, std::as_bytes(std::span(own)))) {
    Sequence& sequence = sequences.emplace_back();
    sequence.resize(bytes.size() / sizeof(typename Sequence::value_type));
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(sequence)).begin());
  }
  return sequences;
}

template <class Value>
  requires std::is_trivially_copyable_v<Value>
std::vector<Value> all_gather_values(Communicator& communicator, const Value& own) {
  std::vector<Value> values;
  for (const auto& bytes : all_gather_bytes(communicator, std::as_bytes(std::span(&own, 1)))) {
    Value value = own;
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(&value, 1)).begin());
    values.push_back(value);
  }
  return values;
}

// In order, this rank included, and its place among them. Neither communicates.
std::vector<int> ranks_on_own_host(const Communicator& communicator);
int local_rank_of(const Communicator& communicator);
// Whether those are all the ranks.
bool is_on_one_host(const Communicator& communicator);

// Waits with no deadline until every host's first rank is here, as it may have a model to download.
void wait_for_hosts(Communicator& communicator);

// Errors that every rank throws at the same point, so the communicator is still in step.
class AgreedInputError : public InputError {
 public:
  using InputError::InputError;
};

// The message starts with the rank that failed.
class AgreedFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Runs `work`, which must call no collective, on every rank. If it threw on any, all throw the
// error of the lowest such rank, as one of the two above. One rank alone throws it unchanged.
// Bad input on another host than rank 0's tells where it was found.
void agree(Communicator& communicator, const std::function<void()>& work);

}  // namespace shardlm
