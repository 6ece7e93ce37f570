// A folder of checksummed files within a size limit, which only its owner can enter. No fault of
// the folder or of a file is an error: a file is then just not there.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "serve/work_queue.h"

namespace shardlm::serve {

struct PrefixCacheSettings {
  std::filesystem::path folder;
  int64_t limit_bytes = 0;
  // Gets a line for the first fault of each kind, on any thread.
  std::function<void(std::string_view)> log;
};

// For one thread, though it reads and writes on its own, which start with the cores of the one that
// makes it.
class PrefixFiles {
 public:
  using Bytes = std::vector<std::byte>;

  // When room is needed, the files with the earliest stamps go.
  struct Stamped {
    std::string name;
    std::filesystem::file_time_type stamp;
  };

  explicit PrefixFiles(PrefixCacheSettings settings);
  // Waits for the writes.
  ~PrefixFiles();

  bool has(const std::string& name) const;
  // None unless it has so many bytes, and is sound. One that is not is removed.
  std::future<std::optional<Bytes>> read(const std::string& name, int64_t bytes);

  void restamp(std::vector<Stamped> files);
  // Unless only files with later stamps could make the room.
  void write(Stamped file, Bytes bytes);
  bool is_being_written(const std::string& name) const;
  // Bytes that wait to be written.
  int64_t backlog() const { return backlog_; }
  int64_t limit_bytes() const { return settings_.limit_bytes; }

 private:
  struct Entry {
    Stamped file;
    int64_t bytes = 0;
  };

  std::optional<Bytes> read_now(const std::string& name, int64_t bytes);
  bool is_private() const;
  void report(std::string_view fault, std::string_view cause);

  // These are for the writer's thread.
  void write_now(const Stamped& file, std::span<const std::byte> bytes);
  void take_stock();
  bool make_room(int64_t bytes, std::filesystem::file_time_type stamp);

  const PrefixCacheSettings settings_;
  const std::filesystem::path folder_;

  // As of the last stock-taking, with the next to go at the back.
  std::vector<Entry> by_age_;
  int64_t room_bytes_ = 0;
  std::chrono::steady_clock::time_point next_stock_taking_;

  mutable std::mutex mutex_;
  std::set<std::string> being_written_;
  std::set<std::string_view> reported_;
  std::atomic<int64_t> backlog_ = 0;

  // Several, as a disk delivers more when it has several requests.
  WorkQueue readers_{4};
  WorkQueue writer_{1};
};

}  // namespace shardlm::serve
