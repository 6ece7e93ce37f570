// A save fills a folder named unfinished-step-N-id-X, and one rename makes it save-K-step-N. K
// counts the saves, so that not even a second save of the same step touches the checkpoint before
// it.
#include "train/checkpoint/checkpoint.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <charconv>
#include <iterator>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "base/checksum.h"
#include "base/error.h"
#include "formats/files/durable_file.h"
#include "formats/json/json_object.h"
#include "formats/weights/safetensors_writer.h"
#include "train/checkpoint/checkpoint_shards.h"
#include "train/checkpoint/saved_history.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr int64_t format_version = 2;
constexpr std::string_view state_file_name = "state.json";
constexpr std::string_view share_advice = "--output must be on a file system that all ranks share";

// Without an id, no rank is writing there.
std::string unfinished_name(UnfinishedSave save) {
  const std::string name = fmt::format("unfinished-step-{}", save.steps_done);
  return save.id == 0 ? name : fmt::format("{}-id-{}", name, save.id);
}

fs::path folder_of(const fs::path& output, UnfinishedSave save) {
  return checkpoints_in(output) / unfinished_name(save);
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
      const int64_t id = number_after("id-", name);
      if (name == unfinished_name({steps_done, id})) unfinished.push_back(entry.path());
      if (name == saved_name(serial, steps_done)) saved[serial] = entry.path();
    }
    if (error && error != std::errc::no_such_file_or_directory) {
      throw InputError("{}: cannot be read: {}", folder.string(), error.message());
    }
  }
};

bool is_checkpoint_file(std::string_view name) {
  return published_name(name) == state_file_name || is_shard_name(published_name(name));
}

std::string in_hex(uint64_t checksum) {
  return fmt::format("{:016x}", checksum);
}

// Of what state.json means, so that it outlives an editor's line ends and indents.
std::string checksum_of_state(const RunState& state, const std::vector<std::string>& shard_sums) {
  std::string text = fmt::format("{}\n{}\n{}\n", state.steps_done, state.has_interim_export,
                                 fmt::join(shard_sums, " "));
  for (const auto& [flag, value] : state.identity) {
    text += Json{flag, value}.dump(-1, ' ', false, Json::error_handler_t::replace);
  }
  return in_hex(checksum_of(std::as_bytes(std::span(text))));
}

std::string wrong_checksum(const fs::path& file) {
  return fmt::format("{}: is damaged: its checksum is not the one that was saved", file.string());
}

// For damage to the newest checkpoint. The way that loses least comes first.
std::string remedy_for(const Listing& listing) {
  const std::string other =
      listing.saved.size() > 1
          ? fmt::format("delete its folder to resume from {}",
                        std::next(listing.saved.rbegin())->second.filename().string())
          : "train the run's export further in a new --output";
  return fmt::format("restore the checkpoint from a copy, or {}, or start again with --overwrite",
                     other);
}

struct StateFile {
  int64_t format = 0;
  RunState state;
  int ranks = 0;
  std::vector<std::string> shard_sums;
};

// Of a later format, it reads no more than the number.
StateFile read_state_file(const fs::path& file) {
  constexpr int64_t most = std::numeric_limits<int32_t>::max();
  const JsonObject saved = JsonObject::read(file);
  StateFile read{.format = saved.get<int64_t>("format", {1, most})};
  if (read.format > format_version) return read;
  read.state.steps_done = saved.get<int64_t>("steps_done", {0, most * most});
  for (auto& [flag, value] : saved.get<JsonObject>("identity").members<std::string>()) {
    read.state.identity[flag] = std::move(value);
  }
  read.ranks = static_cast<int>(saved.get<int64_t>("ranks", {1, most}));
  if (read.format == 1) return read;
  read.state.has_interim_export = saved.get<bool>("interim_export");
  if (const auto history = saved.find<JsonObject>("history")) {
    read.state.history = read_history(*history);
  }
  read.shard_sums = saved.get<std::vector<std::string>>("shard_checksums");
  if (std::ssize(read.shard_sums) != read.ranks ||
      saved.get<std::string>("checksum") != checksum_of_state(read.state, read.shard_sums)) {
    throw InputError(wrong_checksum(file));
  }
  return read;
}

// The folder stays if someone has put other files in it. Of a link, only the link goes.
void remove_checkpoint(const fs::path& folder) {
  std::error_code not_empty;
  if (!is_symlink(folder, not_empty)) remove_files(folder, is_checkpoint_file);
  fs::remove(folder, not_empty);
}

class CheckpointFolder final : public SavedCheckpoint {
 public:
  CheckpointFolder(const fs::path& folder, StateFile saved, const std::string& remedy)
      : folder_(folder),
        state_(std::move(saved.state)),
        shard_sums_(std::move(saved.shard_sums)),
        remedy_(remedy),
        shards_(folder, saved.ranks, remedy) {}

  const RunState& state() const override { return state_; }
  const fs::path& folder() const override { return folder_; }

  void verify(int rank, int ranks) const override {
    for (int shard = rank; shard < std::ssize(shard_sums_); shard += ranks) {
      const fs::path file = folder_ / shard_name(shard);
      if (in_hex(checksum_of_shard(file)) != shard_sums_[shard]) {
        throw InputError("{}; {}", wrong_checksum(file), remedy_);
      }
    }
  }

  void read(const std::string& name, int64_t total_elements, int64_t first_element,
            std::span<float> target) const override {
    shards_.read(name, total_elements, first_element, target);
  }

 private:
  fs::path folder_;
  RunState state_;
  std::vector<std::string> shard_sums_;
  std::string remedy_;
  ShardIndex shards_;
};

}  // namespace

fs::path checkpoints_in(const fs::path& output) {
  return output / "checkpoints";
}

int64_t shard_bytes(std::span<const StateSlice> slices) {
  // With its share of state.json.
  int64_t bytes = 2 * disk_block_bytes;
  for (const StateSlice& slice : slices) {
    bytes += (slice.elements.size() * size_of(DType::f32)) + header_entry_bytes(slice.name);
  }
  return bytes;
}

int64_t checkpoint_bytes_in(const fs::path& output) {
  const Listing listing(output);
  int64_t bytes = 0;
  for (const fs::path& folder : listing.unfinished) {
    bytes += bytes_of_files(folder, is_checkpoint_file);
  }
  for (const auto& [serial, folder] : listing.saved) {
    if (!is_symlink(folder)) bytes += bytes_of_files(folder, is_checkpoint_file);
  }
  return bytes;
}

UnfinishedSave begin_checkpoint(const fs::path& output, int64_t steps_done) {
  discard_unfinished_checkpoints(output);
  std::random_device entropy;
  const UnfinishedSave save{steps_done, std::uniform_int_distribution<int64_t>(1)(entropy)};
  create_folder_durably(folder_of(output, save));
  return save;
}

uint64_t write_checkpoint_shard(const fs::path& output, UnfinishedSave save, int rank, Queue& queue,
                                std::span<const StateSlice> slices) {
  const fs::path folder = folder_of(output, save);
  std::error_code ignored;
  if (!is_directory(folder, ignored)) {
    throw InputError("{}: rank {} cannot see this folder; {}", folder.string(), rank, share_advice);
  }
  return write_shard(folder, rank, queue, slices);
}

void commit_checkpoint(const fs::path& output, UnfinishedSave save, const RunState& state,
                       std::span<const uint64_t> checksums, const fs::path& spared) {
  const auto ranks = static_cast<int>(checksums.size());
  std::vector<std::string> shard_sums(ranks);
  std::ranges::transform(checksums, shard_sums.begin(), in_hex);
  const fs::path folder = folder_of(output, save);
  const Listing earlier(output);
  const int64_t serial = earlier.saved.empty() ? 1 : earlier.saved.rbegin()->first + 1;
  try {
    // The last checkpoint gives way only to one that can be read.
    const ShardIndex readable(folder, ranks, share_advice);
    const Json saved{{"format", format_version},
                     {"steps_done", state.steps_done},
                     {"ranks", ranks},
                     {"identity", state.identity},
                     {"interim_export", state.has_interim_export},
                     {"shard_checksums", shard_sums},
                     {"checksum", checksum_of_state(state, shard_sums)},
                     {"history", history_as_json(state.history)}};
    write_durably(folder / state_file_name,
                  saved.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
    rename_durably(folder, checkpoints_in(output) / saved_name(serial, state.steps_done));
  } catch (...) {
    remove_checkpoint(folder);
    throw;
  }
  remove_older_checkpoints(output, spared);
}

void remove_older_checkpoints(const fs::path& output, const fs::path& spared) {
  const Listing listing(output);
  for (const auto& [serial, folder] : listing.saved) {
    if (serial != listing.saved.rbegin()->first && folder != spared) remove_checkpoint(folder);
  }
}

void abandon_checkpoint(const fs::path& output, UnfinishedSave save) {
  remove_checkpoint(folder_of(output, save));
}

void discard_unfinished_checkpoints(const fs::path& output) {
  std::ranges::for_each(Listing(output).unfinished, remove_checkpoint);
}

void remove_checkpoints_after(const fs::path& output, const fs::path& folder) {
  discard_unfinished_checkpoints(output);
  const int64_t kept_serial = number_after("save-", folder.filename().native());
  for (const auto& [serial, other] : Listing(output).saved) {
    if (serial <= kept_serial) continue;
    // Half deleted under its own name, it might be taken for the current one.
    const fs::path condemned = folder_of(output, {.steps_done = serial});
    rename_durably(other, condemned);
    remove_checkpoint(condemned);
  }
}

std::string current_checkpoint_name(const fs::path& output) {
  const Listing listing(output);
  return listing.saved.empty() ? "" : listing.saved.rbegin()->second.filename();
}

std::unique_ptr<SavedCheckpoint> find_checkpoint(const fs::path& output) {
  const Listing listing(output);
  if (listing.saved.empty()) return nullptr;
  const fs::path& folder = listing.saved.rbegin()->second;
  const fs::path file = folder / state_file_name;
  const std::string remedy = remedy_for(listing);
  StateFile saved;
  try {
    saved = read_state_file(file);
  } catch (const InputError& error) {
    throw InputError("{}; {}", error.what(), remedy);
  }
  if (saved.format > format_version) {
    JsonObject::read(file).refuse(
        "format", fmt::format("this version of shardlm reads only up to {}; resume with the later "
                              "version that saved it",
                              format_version));
  }
  return std::make_unique<CheckpointFolder>(folder, std::move(saved), remedy);
}

std::unique_ptr<SavedCheckpoint> find_spared_checkpoint(const fs::path& folder) {
  try {
    return std::make_unique<CheckpointFolder>(folder, read_state_file(folder / state_file_name),
                                              "");
  } catch (const InputError&) {
    return nullptr;
  }
}

}  // namespace shardlm
