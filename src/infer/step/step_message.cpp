#include "infer/step/step_message.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace shardlm {
namespace {

// Holds the plan for one reply of some thousand tokens.
constexpr size_t start_bytes = 512;

// Calls `visit` for each field, in the message in which they travel.
template <class AnyOrder, class Visit>
void for_each_field(AnyOrder& message, const Visit& visit) {
  visit(message.kind);
  visit(message.count);
  visit(message.requested_ids);
  visit(message.piece_copy);
  visit(message.plan.tokens);
  visit(message.plan.runs);
  visit(message.plan.pages);
  visit(message.plan.predicting);
  visit(message.plan.first_logit_row);
  visit(message.plan.wiped_pages);
  visit(message.plan.window_pages);
  visit(message.plan.window_origins);
  visit(message.plan.state_runs);
  visit(message.plan.earlier_ids);
  visit(message.plan.adapters);
  visit(message.plan.drafts);
  visit(message.plan.hidden_rows);
  visit(message.residual);
}

}  // namespace

void StepBroadcast::share(Communicator& ranks, StepMessage& message) {
  if (ranks.size() == 1) return;
  if (ranks.rank() == 0) pack(message);
  ranks.broadcast_when_ready(start(), 0);
  if (!rest().empty()) ranks.broadcast(rest(), 0);
  if (ranks.rank() != 0) unpack(message);
}

void StepBroadcast::send(Communicator& ranks, const StepMessage& message, int target) {
  pack(message);
  ranks.send(start(), target);
  if (!rest().empty()) ranks.send(rest(), target);
}

void StepBroadcast::send_when_ready(Communicator& ranks, const StepMessage& message, int target) {
  pack(message);
  ranks.send_when_ready(start(), target);
  if (!rest().empty()) ranks.send_when_ready(rest(), target);
}

void StepBroadcast::receive(Communicator& ranks, StepMessage& message, int source) {
  ranks.receive(start(), source);
  receive_rest(ranks, message, source);
}

void StepBroadcast::receive_when_ready(Communicator& ranks, StepMessage& message, int source) {
  ranks.receive_when_ready(start(), source);
  receive_rest(ranks, message, source);
}

void StepBroadcast::receive_rest(Communicator& ranks, StepMessage& message, int source) {
  if (!rest().empty()) ranks.receive(rest(), source);
  unpack(message);
}

// The size of it all, then the fields, each list after its length.
void StepBroadcast::pack(const StepMessage& message) {
  uint64_t size = sizeof(size);
  const auto write = [&](const auto* values, size_t count) {
    const auto bytes = std::as_bytes(std::span(values, count));
    if (bytes_.size() < size + bytes.size()) bytes_.resize(size + bytes.size());
    std::ranges::copy(bytes, bytes_.data() + size);
    size += bytes.size();
  };
  for_each_field(message, [&]<class Field>(const Field& field) {
    if constexpr (std::is_trivially_copyable_v<Field>) {
      write(&field, 1);
    } else {
      const uint64_t length = field.size();
      write(&length, 1);
      write(field.data(), length);
    }
  });
  std::memcpy(bytes_.data(), &size, sizeof(size));
}

void StepBroadcast::unpack(StepMessage& message) const {
  const std::byte* next = bytes_.data() + sizeof(uint64_t);
  const auto read = [&](auto* values, size_t count) {
    const auto bytes = std::as_writable_bytes(std::span(values, count));
    std::copy_n(next, bytes.size(), bytes.begin());
    next += bytes.size();
  };
  for_each_field(message, [&]<class Field>(Field& field) {
    if constexpr (std::is_trivially_copyable_v<Field>) {
      read(&field, 1);
    } else {
      uint64_t length = 0;
      read(&length, 1);
      field.resize(length);
      read(field.data(), length);
    }
  });
}

std::span<std::byte> StepBroadcast::start() {
  if (bytes_.size() < start_bytes) bytes_.resize(start_bytes);
  return std::span(bytes_).first(start_bytes);
}

std::span<std::byte> StepBroadcast::rest() {
  uint64_t size = 0;
  std::memcpy(&size, bytes_.data(), sizeof(size));
  if (size <= start_bytes) return {};
  if (bytes_.size() < size) bytes_.resize(size);
  return std::span(bytes_).subspan(start_bytes, size - start_bytes);
}

}  // namespace shardlm
