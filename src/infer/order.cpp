#include "infer/order.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace shardlm {
namespace {

// Holds the plan for one reply of some thousand tokens.
constexpr size_t start_bytes = 512;

// Calls `visit` for each field, in the order in which they travel.
template <class AnyOrder, class Visit>
void for_each_field(AnyOrder& order, const Visit& visit) {
  visit(order.kind);
  visit(order.count);
  visit(order.wishes);
  visit(order.plan.tokens);
  visit(order.plan.runs);
  visit(order.plan.pages);
  visit(order.plan.predicting);
  visit(order.plan.first_logit_row);
  visit(order.plan.wiped_pages);
  visit(order.plan.window_pages);
  visit(order.plan.window_origins);
  visit(order.plan.state_runs);
  visit(order.residual);
}

}  // namespace

void OrderPost::broadcast(Communicator& ranks, Order& order) {
  if (ranks.size() == 1) return;
  if (ranks.rank() == 0) pack(order);
  ranks.broadcast_when_ready(start(), 0);
  if (!rest().empty()) ranks.broadcast(rest(), 0);
  if (ranks.rank() != 0) unpack(order);
}

void OrderPost::send(Communicator& ranks, const Order& order, int target) {
  pack(order);
  ranks.send(start(), target);
  if (!rest().empty()) ranks.send(rest(), target);
}

void OrderPost::send_when_ready(Communicator& ranks, const Order& order, int target) {
  pack(order);
  ranks.send_when_ready(start(), target);
  if (!rest().empty()) ranks.send_when_ready(rest(), target);
}

void OrderPost::receive(Communicator& ranks, Order& order, int source) {
  ranks.receive(start(), source);
  receive_rest(ranks, order, source);
}

void OrderPost::receive_when_ready(Communicator& ranks, Order& order, int source) {
  ranks.receive_when_ready(start(), source);
  receive_rest(ranks, order, source);
}

void OrderPost::receive_rest(Communicator& ranks, Order& order, int source) {
  if (!rest().empty()) ranks.receive(rest(), source);
  unpack(order);
}

// The size of it all, then the fields, each list after its length.
void OrderPost::pack(const Order& order) {
  uint64_t size = sizeof(size);
  const auto write = [&](const auto* values, size_t count) {
    const auto bytes = std::as_bytes(std::span(values, count));
    if (bytes_.size() < size + bytes.size()) bytes_.resize(size + bytes.size());
    std::ranges::copy(bytes, bytes_.data() + size);
    size += bytes.size();
  };
  for_each_field(order, [&]<class Field>(const Field& field) {
    if constexpr (std::is_scalar_v<Field>) {
      write(&field, 1);
    } else {
      const uint64_t length = field.size();
      write(&length, 1);
      write(field.data(), length);
    }
  });
  std::memcpy(bytes_.data(), &size, sizeof(size));
}

void OrderPost::unpack(Order& order) const {
  const std::byte* next = bytes_.data() + sizeof(uint64_t);
  const auto read = [&](auto* values, size_t count) {
    const auto bytes = std::as_writable_bytes(std::span(values, count));
    std::copy_n(next, bytes.size(), bytes.begin());
    next += bytes.size();
  };
  for_each_field(order, [&]<class Field>(Field& field) {
    if constexpr (std::is_scalar_v<Field>) {
      read(&field, 1);
    } else {
      uint64_t length = 0;
      read(&length, 1);
      field.resize(length);
      read(field.data(), length);
    }
  });
}

std::span<std::byte> OrderPost::start() {
  if (bytes_.size() < start_bytes) bytes_.resize(start_bytes);
  return std::span(bytes_).first(start_bytes);
}

std::span<std::byte> OrderPost::rest() {
  uint64_t size = 0;
  std::memcpy(&size, bytes_.data(), sizeof(size));
  if (size <= start_bytes) return {};
  if (bytes_.size() < size) bytes_.resize(size);
  return std::span(bytes_).subspan(start_bytes, size - start_bytes);
}

}  // namespace shardlm
