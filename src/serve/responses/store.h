// Keeps responses in memory, for the requests that go on from them.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "base/integers.h"

namespace shardlm::serve::responses {

// JSON is kept as text, whose size is known.
struct StoredResponse {
  std::string id;
  std::string cache_salt;
  std::string body;
  // The list of all items so far, so that it needs none of the responses before it.
  std::string conversation;
  // The items of its output, by their ids.
  std::map<std::string, std::string, std::less<>> output;
};

// The one that has gone unused for longest makes room. Safe to use from several threads.
class Store {
 public:
  explicit Store(size_t max_responses = 1024, size_t max_bytes = 128 * mebibyte)
      : max_responses_(max_responses), max_bytes_(max_bytes) {}

  void add(StoredResponse response);

  // Null if it is not here, or was made with another salt.
  std::shared_ptr<const StoredResponse> find(std::string_view id, std::string_view cache_salt);

 private:
  using Queue = std::list<std::shared_ptr<const StoredResponse>>;

  size_t max_responses_;
  size_t max_bytes_;
  std::mutex mutex_;
  Queue by_last_use_;
  std::map<std::string_view, Queue::iterator> by_id_;
  size_t bytes_ = 0;
};

// An item's id holds its response's, so that it is found with no index of its own.
std::string item_id(std::string_view prefix, std::string_view response_id, size_t index);
std::string response_id_in(std::string_view item_id);
std::string new_response_id();

}  // namespace shardlm::serve::responses
