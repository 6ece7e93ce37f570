#include "train/data/same_inputs.h"

#include <fmt/format.h>
#include <algorithm>

#include "base/error.h"
#include "comm/exchange.h"
#include "formats/data/data_paths.h"
#include "formats/files/file_checksum.h"
#include "model/families/family.h"
#include "model/parameters/fingerprint.h"
#include "train/trainable.h"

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
  try {
    const BinaryFile file(*path);
    return {name,
            fmt::format("{} bytes, checksum {:016x}", file.size_bytes(), checksum_of_file(file))};
  } catch (const InputError& unreadable) {
    throw InputError("{} {}", name, unreadable.what());
  }
}

Input describe_files(const std::string& name, const std::vector<fs::path>& paths, DataUse use) {
  constexpr size_t most_listed = 4;
  const DataPaths data = find_data_files(paths, use);
  std::string contents;
  for (const DataPaths::File& file : data.files) {
    contents += (contents.empty() ? "" : "; ") + describe_file(name, file.path).contents;
  }
  if (data.files.size() > most_listed) {
    contents = fmt::format("{} files, checksum {:016x}", data.files.size(),
                           checksum_of(std::as_bytes(std::span(contents))));
  }
  return {name, paths.empty() ? "none" : contents};
}

std::optional<fs::path> if_present(const fs::path& path) {
  return fs::exists(path) ? std::optional(path) : std::nullopt;
}

std::vector<Input> describe_inputs(const TrainingJob& job) {
  const TrainSettings& settings = job.settings;
  const fs::path& folder = job.model_folder;
  ModelSpec spec = read_model_spec(folder);
  const auto base = open_starting_values(folder, settings, spec);
  const TextFiles text = job.text();
  return {{"--model", describe_copy(spec, *base)},
          describe_files("--data", settings.data, DataUse::training),
          describe_files("--eval-data", settings.eval_data, DataUse::evaluation),
          describe_file("the model's tokenizer",
                        if_present(find_tokenizer_file(text.tokenizer_folder))),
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
