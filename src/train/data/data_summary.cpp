#include "train/data/data_summary.h"

#include <fmt/ranges.h>

#include <span>
#include <string>
#include <type_traits>

#include "base/checksum.h"
#include "base/error.h"
#include "base/version.h"
#include "formats/files/durable_file.h"
#include "formats/files/file_checksum.h"
#include "formats/model_files.h"
#include "train/checkpoint/checkpoint.h"

namespace shardlm {
namespace {

// The file is this, then the passages' counts, and then the rows, all as they are in memory.
struct SummaryHeader {
  uint64_t key = 0;
  uint64_t passages = 0;
  uint64_t rows = 0;
  uint64_t checksum = 0;
};
static_assert(std::has_unique_object_representations_v<RowSummary>);

uint64_t checksum_of_summary(const DataSummary& summary) {
  return checksum_of(std::as_bytes(std::span(summary.rows)),
                     checksum_of(std::as_bytes(std::span(summary.passage_tokens)), summary.key));
}

}  // namespace

uint64_t summary_key(const Dataset& data, const std::filesystem::path& model_folder,
                     const ModelSpec& spec, const RowSettings& settings) {
  uint64_t key = data.checksum();
  const auto add = [&](const std::string& text) {
    key = checksum_of(std::as_bytes(std::span(text)), key);
  };
  add(fmt::format("{} {} {} {} {} {} {} {}", program_version(),
                  checksum_of_file(BinaryFile("/proc/self/exe")), data.max_length(),
                  spec.vocabulary, settings.is_raw_text, settings.columns.renamed,
                  settings.columns.ignored, settings.chat_template.has_value()));
  if (settings.chat_template) add(read_model_text(*settings.chat_template));
  const auto add_text_files = [&](const std::filesystem::path& folder) {
    for (const char* name : {"config.json", "generation_config.json", "tokenizer_config.json",
                             "special_tokens_map.json", "chat_template.jinja"}) {
      add(has_model_file(folder / name) ? name + read_model_text(folder / name) : "");
    }
    const std::filesystem::path vocabulary = find_tokenizer_file(folder);
    if (has_model_file(vocabulary)) add(read_model_text(vocabulary));
  };
  add_text_files(model_folder);
  if (settings.adapter_folder) add_text_files(*settings.adapter_folder);
  return key;
}

std::filesystem::path summary_file_in(const std::filesystem::path& output, DataUse use) {
  return checkpoints_in(output) / (use == DataUse::training ? "data.summary" : "eval-data.summary");
}

void write_summary(const std::filesystem::path& file, const DataSummary& summary) {
  const SummaryHeader header{summary.key, summary.passage_tokens.size(), summary.rows.size(),
                             checksum_of_summary(summary)};
  create_folder_durably(file.parent_path());
  DurableFile saved(file);
  saved.write(std::as_bytes(std::span(&header, 1)));
  saved.write(std::as_bytes(std::span(summary.passage_tokens)));
  saved.write(std::as_bytes(std::span(summary.rows)));
  saved.publish();
}

std::optional<DataSummary> read_summary(const std::filesystem::path& file, uint64_t key) {
  try {
    const BinaryFile saved(file);
    int64_t offset = 0;
    const auto read = [&](auto values) {
      saved.read(offset, std::as_writable_bytes(values));
      offset += static_cast<int64_t>(values.size_bytes());
    };
    SummaryHeader header;
    read(std::span(&header, 1));
    const auto size = static_cast<uint64_t>(saved.size_bytes());
    if (header.key != key || header.passages > size / sizeof(int32_t) ||
        header.rows > size / sizeof(RowSummary)) {
      return std::nullopt;
    }
    DataSummary summary{key, std::vector<int32_t>(header.passages),
                        std::vector<RowSummary>(header.rows)};
    read(std::span(summary.passage_tokens));
    read(std::span(summary.rows));
    if (checksum_of_summary(summary) != header.checksum) return std::nullopt;
    return summary;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace shardlm
