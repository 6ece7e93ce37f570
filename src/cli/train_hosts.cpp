#include "cli/train_hosts.h"

#include <fmt/format.h>
#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <functional>
#include <random>
#include <thread>

#include "base/error.h"
#include "cli/failure.h"
#include "cli/folder_lock.h"
#include "cli/launch/line.h"
#include "cli/launch/network.h"
#include "comm/exchange.h"
#include "formats/chat_template_file.h"
#include "model/family.h"
#include "model/fingerprint.h"
#include "model/initial_parameters.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A network file system may be slow to show what another host wrote.
constexpr auto sharing_patience = 3s;

struct Input {
  std::string name;
  std::string contents;
};

// As agree(), but bad input tells where it was found.
void agree_by_name(Communicator& communicator, const std::function<void()>& work) {
  agree(communicator, [&] {
    try {
      work();
    } catch (const InputError& error) {
      if (communicator.rank() == 0) throw;
      throw InputError("{}: {}", rank_name(communicator.rank(), own_host_name()), error.what());
    }
  });
}

Input describe_file(const std::string& name, const std::optional<fs::path>& path) {
  if (!path || path->empty()) return {name, "none"};
  std::error_code error;
  if (!fs::is_regular_file(*path, error)) {
    throw InputError("{} {}: {}. Every host needs that file, as a copy or on a shared file system",
                     name, fs::absolute(*path).string(), error ? error.message() : "not a file");
  }
  std::ifstream file(*path, std::ios::binary);
  if (!file) throw InputError("{} {}: {}", name, path->string(), std::strerror(errno));
  uint64_t checksum = 0;
  std::vector<uint64_t> words(mebibyte / sizeof(uint64_t));
  while (file) {
    std::ranges::fill(words, 0);
    file.read(reinterpret_cast<char*>(words.data()), mebibyte);
    for (const uint64_t word : words) {
      checksum = std::rotl((checksum ^ word) * 0x100000001B3U, 29);
    }
  }
  return {name, fmt::format("{} bytes, checksum {:016x}", fs::file_size(*path), checksum)};
}

std::optional<fs::path> if_present(const fs::path& path) {
  return fs::exists(path) ? std::optional(path) : std::nullopt;
}

std::vector<Input> describe_inputs(const TrainingJob& job) {
  const TrainSettings& settings = job.settings;
  const fs::path& folder = job.model_folder;
  const ModelSpec spec = read_model_spec(folder);
  const auto base = settings.from_scratch ? initial_parameters(folder, spec, settings.batches.seed)
                                          : open_checkpoint(folder, spec);
  const std::optional<fs::path>& own_template = settings.rows.chat_template;
  return {
      {"--model", describe_model(spec, *base)},
      describe_file("--data", settings.data),
      describe_file("--eval-data", settings.eval_data),
      describe_file("the model's tokenizer", if_present(folder / "tokenizer.json")),
      describe_file("the chat template", own_template ? own_template : find_chat_template(folder))};
}

// Of the ranks that read the same files on one host, only the first has to look at them.
std::vector<int> ranks_with_own_files(Communicator& communicator, const TrainingJob& job) {
  const std::vector<std::string> sources = all_gather_sequences(
      communicator,
      join_fields({std::to_string(communicator.host_of(communicator.rank())), job.model_folder,
                   job.settings.data, job.settings.eval_data.value_or("")}));
  std::vector<int> ranks;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (std::ranges::find(sources, sources[rank]) == sources.begin() + rank) ranks.push_back(rank);
  }
  return ranks;
}

bool shows_mark(const fs::path& output, const std::string& mark) {
  const auto deadline = std::chrono::steady_clock::now() + sharing_patience;
  while (true) {
    // Opening the folder makes NFS forget that the file was not there.
    std::error_code missing;
    const fs::directory_iterator listing(output, missing);
    std::string seen;
    std::ifstream(output / lock_name) >> seen;
    if (seen == mark) return true;
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(100ms);
  }
}

}  // namespace

void check_same_inputs(Communicator& communicator, const TrainingJob& job) {
  wait_for_hosts(communicator);
  const std::vector<int> readers = ranks_with_own_files(communicator, job);
  if (readers.size() == 1) return;

  std::vector<Input> inputs;
  agree_by_name(communicator, [&] {
    if (std::ranges::count(readers, communicator.rank()) != 0) inputs = describe_inputs(job);
  });
  std::vector<std::string> contents(inputs.size());
  std::ranges::transform(inputs, contents.begin(), &Input::contents);
  std::string packed = join_fields(contents);
  broadcast_sequence(communicator, packed, 0);
  const std::vector<std::string> first = split_fields(packed);
  agree_by_name(communicator, [&] {
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (contents[index] == first[index]) continue;
      throw InputError("{} is ({}) here, but ({}) for rank 0. Give every host the same files",
                       inputs[index].name, contents[index], first[index]);
    }
  });
}

void check_shared_output(Communicator& communicator, const fs::path& output) {
  if (std::ssize(ranks_on_own_host(communicator)) == communicator.size()) return;
  std::string mark;
  agree(communicator, [&] {
    if (communicator.rank() != 0) return;
    std::random_device entropy;
    mark = std::to_string(std::uniform_int_distribution<uint64_t>()(entropy));
    std::ofstream file(output / lock_name);
    file << mark;
    file.close();
    if (!file) {
      throw InputError("--output {}: cannot be written: {}", output.string(), std::strerror(errno));
    }
  });
  broadcast_sequence(communicator, mark, 0);
  agree_by_name(communicator, [&] {
    if (shows_mark(output, mark)) return;
    throw InputError(
        "--output {} is not the folder that rank 0 writes to. Checkpoints need a file system that "
        "all hosts share, such as NFS, at the same path on each",
        fs::absolute(output).string());
  });
}

}  // namespace shardlm
