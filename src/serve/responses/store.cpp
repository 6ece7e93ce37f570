#include "serve/responses/store.h"

#include <fmt/format.h>
#include <utility>

#include "serve/chat/reply.h"

namespace shardlm::serve::responses {
namespace {

constexpr std::string_view response_prefix = "resp_";
constexpr size_t random_letters = 32;

size_t bytes_of(const StoredResponse& response) {
  size_t bytes = response.cache_salt.size() + response.body.size() + response.conversation.size();
  for (const auto& [id, item] : response.output)
    bytes += id.size() + item.size();
  return bytes;
}

}  // namespace

void Store::add(StoredResponse response) {
  const size_t bytes = bytes_of(response);
  if (bytes > max_bytes_) return;
  // Text that was built by appending may hold twice its size.
  response.body.shrink_to_fit();
  response.conversation.shrink_to_fit();
  auto added = std::make_shared<const StoredResponse>(std::move(response));
  const std::string_view id = added->id;

  const std::scoped_lock lock(mutex_);
  by_id_.emplace(id, by_last_use_.insert(by_last_use_.end(), std::move(added)));
  bytes_ += bytes;
  while (by_last_use_.size() > max_responses_ || bytes_ > max_bytes_) {
    const StoredResponse& oldest = *by_last_use_.front();
    bytes_ -= bytes_of(oldest);
    by_id_.erase(oldest.id);
    by_last_use_.pop_front();
  }
}

std::shared_ptr<const StoredResponse> Store::find(std::string_view id,
                                                  std::string_view cache_salt) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end() || (*found->second)->cache_salt != cache_salt) return nullptr;
  by_last_use_.splice(by_last_use_.end(), by_last_use_, found->second);
  return *found->second;
}

std::string item_id(std::string_view prefix, std::string_view response_id, size_t index) {
  return fmt::format("{}_{}{}", prefix, response_id.substr(response_prefix.size()), index);
}

std::string response_id_in(std::string_view item_id) {
  return fmt::format("{}{}", response_prefix,
                     item_id.substr(item_id.find('_') + 1, random_letters));
}

std::string new_response_id() {
  return chat::random_id(response_prefix, random_letters);
}

}  // namespace shardlm::serve::responses
