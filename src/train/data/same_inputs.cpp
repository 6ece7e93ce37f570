#include "train/data/same_inputs.h"

#include <fmt/format.h>
#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "base/error.h"
#include "comm/exchange.h"
#include "model/families/family.h"
#include "model/parameters/fingerprint.h"
#include "model/parameters/initial_parameters.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

struct Input {
  std::string name;
  std::string contents;
};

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

Input describe_files(const std::string& name, const std::vector<fs::path>& paths) {
  std::string contents;
  for (const fs::path& path : paths) {
    contents += (contents.empty() ? "" : "; ") + describe_file(name, path).contents;
  }
  return {name, paths.empty() ? "none" : contents};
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
  const TextFiles text = job.text();
  return {
      {"--model", describe_copy(spec, *base)},
      describe_files("--data", settings.data),
      describe_files("--eval-data", settings.eval_data),
      describe_file("the model's tokenizer", if_present(text.tokenizer_folder / "tokenizer.json")),
      {"--adapter", settings.lora ? describe_starting_adapter(spec, *settings.lora) : "none"},
      describe_file("the chat template", text.find_template())};
}

// Of the ranks that read the same files on one host, only the first has to look at them.
std::vector<int> ranks_with_own_files(Communicator& communicator, const TrainingJob& job) {
  std::string own =
      fmt::format("{}\n{}", communicator.host_of(communicator.rank()), job.model_folder.string());
  for (const auto* files : {&job.settings.data, &job.settings.eval_data}) {
    for (const fs::path& file : *files)
      own += '\n' + file.string();
  }
  const std::vector<std::string> sources = all_gather_sequences(communicator, own);
  std::vector<int> ranks;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (std::ranges::find(sources, sources[rank]) == sources.begin() + rank) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

void check_same_inputs(Communicator& communicator, const TrainingJob& job) {
  wait_for_hosts(communicator);
  const std::vector<int> readers = ranks_with_own_files(communicator, job);
  if (readers.size() == 1) return;

  std::vector<Input> inputs;
  agree(communicator, [&] {
    if (std::ranges::count(readers, communicator.rank()) != 0) inputs = describe_inputs(job);
  });
  uint64_t count = inputs.size();
  broadcast_value(communicator, count, 0);
  std::vector<std::string> first(count);
  for (size_t index = 0; index < count; ++index) {
    if (communicator.rank() == 0) first[index] = inputs[index].contents;
    broadcast_sequence(communicator, first[index], 0);
  }
  agree(communicator, [&] {
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (inputs[index].contents == first[index]) continue;
      throw InputError("{} is ({}) here, but ({}) for rank 0. Give every host the same files",
                       inputs[index].name, inputs[index].contents, first[index]);
    }
  });
}

}  // namespace shardlm
