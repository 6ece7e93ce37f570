// A save fills a folder named unfinished-step-N, and one rename makes it save-K-step-N. K counts
// the saves, so that not even a second save of the same step touches the checkpoint before it.
#include "train/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/durable_file.h"
#include "formats/json_object.h"
#include "train/checkpoint_shards.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr int64_t format_version = 1;
constexpr std::string_view state_file_name = "state.json";
constexpr std::string_view share_advice = "--output must be on a file system that all ranks share";
constexpr std::string_view restore_advice =
    "restore the checkpoint from a copy, or start again with --overwrite";

fs::path checkpoints_in(const fs::path& output) {
  return output / "checkpoints";
}

std::string unfinished_name(int64_t steps_done) {
  return fmt::format("unfinished-step-{}", steps_done);
}

std::string saved_name(int64_t serial, int64_t steps_done) {
  return fmt::format("save-{}-step-{}", serial, steps_done);
}

// The number that follows `word` in `name`, or 0.
int64_t number_after(std::string_view word, std::string_view name) {
  int64_t number = 0;
  const size_t found = name.find(word);
  if (found != std::string_view::npos) {
    std::from_chars(name.begin() + found + word.size(), name.end(), number);
  }
  return number;
}

// Only the folders whose names are exactly ours: a user's "save-2-step-40.copy" is neither.
struct Listing {
  std::vector<fs::path> unfinished;
  // By their serial numbers.
  std::map<int64_t, fs::path> saved;

  explicit Listing(const fs::path& output) {
    const fs::path folder = checkpoints_in(output);
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      const int64_t serial = number_after("save-", name);
      const int64_t steps_done = number_after("step-", name);
      if (name == unfinished_name(steps_done)) unfinished.push_back(entry.path());
      if (name == saved_name(serial, steps_done)) saved[serial] = entry.path();
    }
    if (error && error != std::errc::no_such_file_or_directory) {
      throw InputError("{}: cannot be read: {}", folder.string(), error.message());
    }
  }
};

// The folder stays if someone has put other files in it. Of a link, only the link goes.
void remove_checkpoint(const fs::path& folder) {
  std::error_code not_empty;
  if (!is_symlink(folder, not_empty)) {
    remove_files(folder, [](std::string_view name) {
      return published_name(name) == state_file_name || is_shard_name(published_name(name));
    });
  }
  fs::remove(folder, not_empty);
}

class CheckpointFolder final : public SavedCheckpoint {
 public:
  CheckpointFolder(RunState state, ShardIndex shards)
      : state_(std::move(state)), shards_(std::move(shards)) {}

  const RunState& state() const override { return state_; }

  void read(const std::string& name, int64_t total_elements, int64_t first_element,
            std::span<float> target) const override {
    shards_.read(name, total_elements, first_element, target);
  }

 private:
  RunState state_;
  ShardIndex shards_;
};

}  // namespace

void begin_checkpoint(const fs::path& output, int64_t steps_done) {
  discard_unfinished_checkpoint(output);
  create_folder_durably(checkpoints_in(output) / unfinished_name(steps_done));
}

void write_checkpoint_shard(const fs::path& output, int64_t steps_done, int rank, Queue& queue,
                            std::span<const StateSlice> slices) {
  const fs::path folder = checkpoints_in(output) / unfinished_name(steps_done);
  std::error_code ignored;
  if (!is_directory(folder, ignored)) {
    throw InputError("{}: rank {} cannot see this folder; {}", folder.string(), rank, share_advice);
  }
  write_shard(folder, rank, queue, slices);
}

void commit_checkpoint(const fs::path& output, const RunState& state, int ranks) {
  const fs::path folder = checkpoints_in(output) / unfinished_name(state.steps_done);
  const Listing earlier(output);
  const int64_t serial = earlier.saved.empty() ? 1 : earlier.saved.rbegin()->first + 1;
  try {
    // The last checkpoint gives way only to one that can be read.
    const ShardIndex readable(folder, ranks, share_advice);
    const Json saved{{"format", format_version},
                     {"steps_done", state.steps_done},
                     {"ranks", ranks},
                     {"identity", state.identity}};
    write_durably(folder / state_file_name,
                  saved.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
    rename_durably(folder, checkpoints_in(output) / saved_name(serial, state.steps_done));
  } catch (...) {
    remove_checkpoint(folder);
    throw;
  }
  for (const auto& [older_serial, older] : earlier.saved) {
    remove_checkpoint(older);
  }
}

void discard_unfinished_checkpoint(const fs::path& output) {
  std::ranges::for_each(Listing(output).unfinished, remove_checkpoint);
}

void remove_checkpoints(const fs::path& output) {
  discard_unfinished_checkpoint(output);
  for (const auto& [serial, folder] : Listing(output).saved) {
    remove_checkpoint(folder);
  }
}

std::unique_ptr<SavedCheckpoint> find_checkpoint(const fs::path& output) {
  const Listing listing(output);
  if (listing.saved.empty()) return nullptr;
  const fs::path& folder = listing.saved.rbegin()->second;

  constexpr int64_t most = std::numeric_limits<int32_t>::max();
  const JsonObject saved = JsonObject::read(folder / state_file_name);
  if (saved.get<int64_t>("format", {1, most}) > format_version) {
    saved.refuse("format", fmt::format("this version of shardlm reads only up to {}; resume with "
                                       "the later version that saved it",
                                       format_version));
  }
  RunState state{.steps_done = saved.get<int64_t>("steps_done", {0, most * most})};
  for (auto& [flag, value] : saved.get<JsonObject>("identity").members<std::string>()) {
    state.identity[flag] = std::move(value);
  }
  const auto ranks = static_cast<int>(saved.get<int64_t>("ranks", {1, most}));
  return std::make_unique<CheckpointFolder>(std::move(state),
                                            ShardIndex(folder, ranks, restore_advice));
}

}  // namespace shardlm
