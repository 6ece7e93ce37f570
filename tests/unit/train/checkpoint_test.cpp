#include "train/checkpoint/checkpoint.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/split.h"
#include "device/cpu/cpu_device.h"
#include "formats/files/durable_file.h"
#include "formats/json/json_file.h"
#include "support/file_size_limit.h"
#include "support/files_in.h"
#include "support/input_error.h"
#include "support/safetensors_bytes.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::ElementsAre;

class Checkpoints : public testing::Test {
 protected:
  Checkpoints() { fill(0); }

  // Tensors smaller than the rank count too.
  void fill(float first, const std::vector<size_t>& sizes = {9, 12, 20, 20, 12, 3, 1}) {
    tensors.clear();
    for (const size_t size : sizes) {
      std::vector<float>& values = tensors["state:" + std::to_string(tensors.size())];
      values.resize(size);
      std::iota(values.begin(), values.end(), first);
      first += static_cast<float>(size);
    }
  }

  void write_shard(UnfinishedSave save, int rank, int ranks) {
    std::vector<StateSlice> slices;
    for (auto& [name, values] : tensors) {
      const Range share = Split::even(std::ssize(values), ranks).share(rank);
      slices.push_back({name, std::ssize(values), share,
                        Tensor::dense(values.data() + share.begin, DType::f32, 1, share.size())});
    }
    checksums.resize(ranks);
    checksums[rank] = write_checkpoint_shard(output.path(), save, rank, *queue, slices);
    planned_bytes = shard_bytes(slices);
  }

  void write_shards(int64_t steps_done, int ranks) {
    begun = begin_checkpoint(output.path(), steps_done);
    for (int rank = 0; rank < ranks; ++rank) {
      write_shard(begun, rank, ranks);
    }
  }

  void save(int64_t steps_done, int ranks, const fs::path& spared = {}) {
    write_shards(steps_done, ranks);
    commit(spared);
  }

  void commit(const fs::path& spared = {}) {
    commit_checkpoint(output.path(), begun, {begun.steps_done, {{"--lr", "0.1"}}}, checksums,
                      spared);
  }

  std::vector<float> read(const std::string& name, int64_t total, Range elements) const {
    std::vector<float> values(elements.size());
    find_checkpoint(output.path())->read(name, total, elements.begin, values);
    return values;
  }

  float first_value() const { return read("state:0", 9, {0, 1})[0]; }
  fs::path folder() const { return output.path() / "checkpoints"; }
  fs::path unfinished_folder() const {
    return folder() / fmt::format("unfinished-step-{}-id-{}", begun.steps_done, begun.id);
  }

  TempDir output;
  std::unique_ptr<Device> device = open_cpu_device({});
  std::unique_ptr<Queue> queue = device->create_queue();
  std::map<std::string, std::vector<float>> tensors;
  UnfinishedSave begun;
  std::vector<uint64_t> checksums;
  int64_t planned_bytes = 0;
};

TEST_F(Checkpoints, ReadAnyRangeWhateverRanksWroteIt) {
  std::mt19937 random(1);
  for (int ranks = 1; ranks <= 8; ++ranks) {
    fill(100.0F * static_cast<float>(ranks));
    save(ranks, ranks);
    EXPECT_EQ(find_checkpoint(output.path())->state().steps_done, ranks);
    for (const auto& [name, values] : tensors) {
      std::uniform_int_distribution<int64_t> bound(0, std::ssize(values));
      const auto [begin, end] = std::minmax({bound(random), bound(random)});
      EXPECT_EQ(read(name, std::ssize(values), {begin, end}),
                std::vector(values.begin() + begin, values.begin() + end));
      EXPECT_EQ(read(name, std::ssize(values), {0, std::ssize(values)}), values);
    }
  }
}

TEST_F(Checkpoints, HoldATensorLargerThanThePiecesInWhichItIsWritten) {
  constexpr int64_t size = (5 * mebibyte / 2) + 1;
  fill(0, {size});
  save(1, 2);
  EXPECT_TRUE(read("state:0", size, {0, size}) == tensors["state:0"]);
  EXPECT_NO_THROW(find_checkpoint(output.path())->verify(0, 1));
}

TEST_F(Checkpoints, CountOnlyOnceCommitted) {
  write_shards(4, 2);
  EXPECT_EQ(find_checkpoint(output.path()), nullptr);
  save(5, 2);
  fill(100);
  // Even the same step again leaves the last one alone.
  write_shards(5, 3);
  EXPECT_EQ(first_value(), 0);
  save(5, 1);
  EXPECT_EQ(first_value(), 100);
  EXPECT_THAT(files_in(folder()),
              ElementsAre("save-2-step-5/rank-0.safetensors", "save-2-step-5/state.json"));
}

TEST_F(Checkpoints, IgnoreAnOlderOneThatWasHalfDeleted) {
  for (int step = 1; step <= 10; ++step) {
    save(step, 1);
  }
  output.write("checkpoints/save-9-step-9/rank-1.safetensors", "");
  EXPECT_EQ(find_checkpoint(output.path())->state().steps_done, 10);
}

TEST_F(Checkpoints, DeleteOnlyTheirOwnFiles) {
  save(1, 2);
  output.write("checkpoints/save-1-step-1/notes.txt", "");
  output.write("checkpoints/save-7-step-1.copy/state.json", "");
  save(2, 2);
  EXPECT_EQ(find_checkpoint(output.path())->state().steps_done, 2);
  EXPECT_THAT(files_in(folder()),
              ElementsAre("save-1-step-1/notes.txt", "save-2-step-2/rank-0.safetensors",
                          "save-2-step-2/rank-1.safetensors", "save-2-step-2/state.json",
                          "save-7-step-1.copy/state.json"));
}

TEST_F(Checkpoints, DoNotCommitWithAShardMissingOrShort) {
  save(1, 2);
  const auto before = files_in(folder());
  const auto commit = [&] {
    commit_checkpoint(output.path(), begun, {2}, std::span(checksums).first(2));
  };
  const auto shard = [&] { return unfinished_folder() / "rank-1.safetensors"; };

  write_shards(2, 2);
  remove(shard());
  EXPECT_THAT(commit, refuses_with("rank-1.safetensors: is missing; --output must be on a file"));
  write_shards(2, 2);
  resize_file(shard(), file_size(shard()) - 1);
  EXPECT_THAT(commit, refuses_with("rank-1.safetensors: is truncated"));
  write_shards(2, 2);
  write_shard(begun, 1, 3);
  EXPECT_THAT(commit, refuses_with("each element of state:0 exactly once"));
  EXPECT_EQ(files_in(folder()), before);
}

TEST_F(Checkpoints, NameARankThatCannotSeeTheFolder) {
  EXPECT_THAT([&] { write_shard({1, 7}, 1, 2); }, refuses_with("rank 1 cannot see this folder"));
}

TEST_F(Checkpoints, OutliveAFullDisk) {
  save(1, 2);
  const auto before = files_in(folder());
  fill(100);
  begun = begin_checkpoint(output.path(), 2);
  write_shard(begun, 0, 2);
  const auto write_too_much = [&] {
    const FileSizeLimit limit(100);
    write_shard(begun, 1, 2);
  };
  EXPECT_THROW(write_too_much(), WriteError);
  abandon_checkpoint(output.path(), begun);
  EXPECT_EQ(files_in(folder()), before);
  EXPECT_EQ(first_value(), 0);
}

TEST_F(Checkpoints, AreOutOfReachOfARankThatWakesInTheNextJob) {
  // It froze before it had opened its file, or half-way through it.
  const UnfinishedSave lost = begun = begin_checkpoint(output.path(), 2);
  std::optional<DurableFile> open_file(unfinished_folder() / "rank-1.safetensors");

  write_shards(2, 2);
  // The next job's rank 1 may be half-way too.
  DurableFile rewritten(unfinished_folder() / "rank-1.safetensors");
  const std::string bytes = read_text_file(unfinished_folder() / "rank-1.safetensors");
  rewritten.write(std::as_bytes(std::span(bytes)));

  const auto wake = [&] {
    fill(100);
    EXPECT_THROW(write_shard(lost, 1, 2), InputError);
    abandon_checkpoint(output.path(), lost);
  };
  open_file->write(std::as_bytes(std::span("stale")));
  EXPECT_THROW(open_file->publish(), WriteError);
  open_file.reset();
  wake();
  rewritten.publish();
  commit();
  wake();

  EXPECT_NO_THROW(find_checkpoint(output.path())->verify(0, 1));
  EXPECT_EQ(read("state:0", 9, {8, 9})[0], 8);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
}

TEST_F(Checkpoints, ClearWhatSavesWithAndWithoutAnIdLeft) {
  output.write("checkpoints/unfinished-step-4/rank-1.safetensors", "");
  output.write("checkpoints/unfinished-step-4-id-12/rank-2.safetensors.partial", "");
  output.write("checkpoints/unfinished-step-4-id-12.copy/rank-2.safetensors", "");
  save(1, 1);
  EXPECT_THAT(files_in(folder()),
              ElementsAre("save-1-step-1/rank-0.safetensors", "save-1-step-1/state.json",
                          "unfinished-step-4-id-12.copy/rank-2.safetensors"));
}

TEST_F(Checkpoints, NameTheFileThatIsCutShortAtAnyByte) {
  fill(0, {3});
  save(1, 2);
  for (const std::string name : {"rank-1.safetensors", "state.json"}) {
    const fs::path path = folder() / "save-1-step-1" / name;
    const std::string bytes = read_text_file(path);
    for (size_t size = 0; size + 1 < bytes.size(); ++size) {
      output.write(path, bytes.substr(0, size));
      EXPECT_THAT([&] { find_checkpoint(output.path()); }, refuses_with(name));
    }
    output.write(path, bytes);
  }
}

TEST_F(Checkpoints, NeverGiveOtherValuesOrAnotherStateAfterAFlippedBit) {
  fill(0, {3});
  save(1, 2);
  const RunState saved = find_checkpoint(output.path())->state();
  for (const std::string name : {"rank-1.safetensors", "state.json"}) {
    const fs::path path = folder() / "save-1-step-1" / name;
    const std::string bytes = read_text_file(path);
    for (size_t index = 0; index < bytes.size(); ++index) {
      std::string damaged = bytes;
      damaged[index] ^= 1;
      output.write(path, damaged);
      try {
        const auto checkpoint = find_checkpoint(output.path());
        checkpoint->verify(0, 1);
        EXPECT_EQ(checkpoint->state().steps_done, saved.steps_done) << index;
        EXPECT_EQ(checkpoint->state().identity, saved.identity) << index;
        EXPECT_EQ(read("state:0", 3, {0, 3}), tensors["state:0"]) << index;
      } catch (const InputError& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("save-1-step-1"));
        EXPECT_THAT(error.what(), testing::ContainsRegex("export further|the later version"));
      }
    }
    output.write(path, bytes);
  }
}

TEST_F(Checkpoints, HaveEachFileVerifiedByOneOfAnyNumberOfRanks) {
  save(1, 3);
  const fs::path shard = folder() / "save-1-step-1/rank-2.safetensors";
  std::string bytes = read_text_file(shard);
  bytes.back() ^= 1;
  output.write(shard, bytes);
  const auto checkpoint = find_checkpoint(output.path());
  EXPECT_THAT([&] { checkpoint->verify(0, 2); }, refuses_with("rank-2.safetensors: is damaged"));
  EXPECT_NO_THROW(checkpoint->verify(1, 2));
}

TEST_F(Checkpoints, GoBackToOneThatWasSpared) {
  save(1, 1);
  const fs::path first = find_checkpoint(output.path())->folder();
  fill(100);
  save(2, 1, first);
  save(3, 1, first);
  EXPECT_EQ(first_value(), 100);
  EXPECT_EQ(files_in(folder()).size(), 4);
  remove_checkpoints_after(output.path(), first);
  EXPECT_EQ(first_value(), 0);
  EXPECT_EQ(files_in(folder()).size(), 2);
}

TEST_F(Checkpoints, NameTheOneToGoBackToIfTheNewestIsDamaged) {
  save(1, 1);
  fill(100);
  save(2, 1, folder() / "save-1-step-1");
  output.write("checkpoints/save-2-step-2/state.json", "{");
  EXPECT_THAT([&] { find_checkpoint(output.path()); },
              refuses_with("delete its folder to resume from save-1-step-1"));
  fs::remove_all(folder() / "save-2-step-2");
  EXPECT_EQ(first_value(), 0);
}

TEST_F(Checkpoints, TakeNoMoreRoomThanPlanned) {
  fill(0, std::vector<size_t>(300, 1000));
  save(1, 1);
  EXPECT_LE(checkpoint_bytes_in(output.path()), planned_bytes);
  EXPECT_GT(checkpoint_bytes_in(output.path()), planned_bytes * 95 / 100);
}

TEST_F(Checkpoints, RefuseASliceThatIsNoneOfTheirs) {
  save(1, 1);
  for (const std::string name : {"w", "w:1", "w:x:1", "w:-1:1", "w:1:1", "w:0:1 "}) {
    output.write("checkpoints/save-1-step-1/rank-0.safetensors",
                 safetensors_bytes({{name, {"F32", {1}, "1234"}}}));
    EXPECT_THAT([&] { find_checkpoint(output.path()); }, refuses_with("is not a slice"));
  }
}

TEST_F(Checkpoints, RefuseATensorThatTheyLackOrHaveInAnotherSize) {
  save(1, 1);
  EXPECT_THAT([&] { read("other", 9, {}); }, refuses_with("has no other"));
  EXPECT_THAT([&] { read("state:0", 10, {}); }, refuses_with("state:0 has 9 elements, not 10"));
}

TEST_F(Checkpoints, RefuseALaterFormat) {
  output.write("checkpoints/save-1-step-1/state.json", R"({"format": 3})");
  EXPECT_THAT([&] { find_checkpoint(output.path()); }, refuses_with("format is 3, but this"));
}

// These bytes must never change: users have checkpoints like them.
TEST_F(Checkpoints, OpenFormatOne) {
  output.write("checkpoints/save-3-step-40/state.json",
               R"({"format": 1, "steps_done": 40, "ranks": 2, "identity": {"--seed": "42"}})");
  output.write("checkpoints/save-3-step-40/rank-0.safetensors",
               "\x40\0\0\0\0\0\0\0"
               R"({"w:0:3":{"data_offsets":[0,8],"dtype":"F32","shape":[2]}}      )"
               "\0\0\x80\x3F\0\0\0\xC0"s);
  output.write("checkpoints/save-3-step-40/rank-1.safetensors",
               "\x40\0\0\0\0\0\0\0"
               R"({"w:2:3":{"data_offsets":[0,4],"dtype":"F32","shape":[1]}}      )"
               "\0\0\0\x3F"s);
  const auto checkpoint = find_checkpoint(output.path());
  EXPECT_EQ(checkpoint->state().steps_done, 40);
  EXPECT_THAT(checkpoint->state().identity, ElementsAre(testing::Pair("--seed", "42")));
  EXPECT_NO_THROW(checkpoint->verify(0, 1));
  EXPECT_THAT(read("w", 3, {0, 3}), ElementsAre(1, -2, 0.5));
}

// Nor must these.
TEST_F(Checkpoints, OpenFormatTwo) {
  output.write("checkpoints/save-3-step-40/state.json",
               R"({"format": 2, "steps_done": 40, "ranks": 1, "identity": {"--seed": "42"},
                   "interim_export": true, "shard_checksums": ["ed5cf77c9f95faa4"],
                   "checksum": "153c251b52867cde"})");
  output.write("checkpoints/save-3-step-40/rank-0.safetensors",
               "\x40\0\0\0\0\0\0\0"
               R"({"w:0:2":{"data_offsets":[0,8],"dtype":"F32","shape":[2]}}      )"
               "\0\0\x80\x3F\0\0\0\xC0"s);
  const auto checkpoint = find_checkpoint(output.path());
  EXPECT_TRUE(checkpoint->state().has_interim_export);
  EXPECT_NO_THROW(checkpoint->verify(0, 1));
  EXPECT_THAT(read("w", 2, {0, 2}), ElementsAre(1, -2));
}

}  // namespace
}  // namespace shardlm
