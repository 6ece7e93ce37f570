#include "serve/batch/fingerprint.h"

#include <array>
#include <charconv>
#include <ctime>
#include <span>

#include "base/checksum.h"
#include "formats/chat_template_file.h"
#include "formats/files/binary_file.h"
#include "formats/weights/weight_files.h"
#include "model/adapters/lora.h"

namespace shardlm::batch {
namespace {

namespace fs = std::filesystem;

// To read all the weights would take one host longer than the ranks take to load them. Training
// changes nearly every number of a matrix, which these windows do not miss.
uint64_t checksum_of_samples(const fs::path& path, uint64_t checksum) {
  constexpr int64_t windows = 1024;
  constexpr int64_t window_bytes = 4096;
  const BinaryFile file(path);
  const int64_t stride = std::max(window_bytes, file.size_bytes() / windows);
  checksum += file.size_bytes();
  for (int64_t offset = 0; offset < file.size_bytes(); offset += stride) {
    const std::string window = file.read_text(offset, window_bytes);
    checksum = checksum_of(std::as_bytes(std::span(window)), checksum);
  }
  return checksum;
}

uint32_t checksum_of_model(const OpenedModel& model, const std::optional<std::string>& adapter) {
  const TextFiles& text = model.text;
  std::vector<fs::path> files;
  if (!model.has_random_weights) files = list_weight_files(model.folder);
  // A GGUF file holds these itself.
  files.insert(files.end(),
               {model.folder / "config.json", text.generation_folder / "generation_config.json",
                text.tokenizer_folder / "tokenizer.json",
                text.settings_folder / tokenizer_config_name, text.find_template().value_or("")});
  if (adapter) {
    files.push_back(fs::path(*adapter) / adapter_config_name);
    files.push_back(fs::path(*adapter) / adapter_weights_name);
  }
  uint64_t checksum = 0;
  for (const fs::path& file : files) {
    if (has_entry(file)) checksum = checksum_of_samples(file, checksum);
  }
  return static_cast<uint32_t>(checksum);
}

uint32_t checksum_of_settings(const OpenedModel& model, const Defaults& defaults,
                              const Request& usual, bool has_ids) {
  const Sampling& sampling = usual.sampling;
  const std::optional<uint64_t> seed = defaults.reply.seed;
  std::string text = fmt::format(
      "{} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", name_of(model.format),
      name_of(model.spec.kv_dtype.value()), model.spec.context, defaults.is_chat, has_ids,
      seed ? std::to_string(*seed) : "", usual.max_tokens.value_or(0), defaults.reply.ignore_eos,
      sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p,
      sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty);
  for (const std::string& stop : defaults.reply.stop_strings)
    text += '\0' + stop;
  return static_cast<uint32_t>(checksum_of(std::as_bytes(std::span(text))));
}

uint32_t day_for_template(const TextFiles& files) {
  const std::optional<fs::path> file = files.find_template();
  if (!file || read_chat_template(*file).find("strftime_now") == std::string::npos) return 0;
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return static_cast<uint32_t>((now + local.tm_gmtoff) / day_s);
}

}  // namespace

std::string Fingerprint::text() const {
  return fmt::format("{:x}-{:08x}-{:08x}-{:08x}-{:x}", version, model, settings, line, day);
}

std::optional<Fingerprint> Fingerprint::parse(std::string_view text) {
  std::array<uint32_t, 5> parts{};
  std::string_view rest = text;
  for (uint32_t& part : parts) {
    const char* end = std::from_chars(rest.begin(), rest.end(), part, 16).ptr;
    rest.remove_prefix(std::min<size_t>(end - rest.data() + 1, rest.size()));
  }
  const Fingerprint read{parts[1], parts[2], parts[3], parts[4]};
  return read.text() == text ? std::optional(read) : std::nullopt;
}

Fingerprint fingerprint_job(const OpenedModel& model, const std::optional<std::string>& adapter,
                            const Defaults& defaults, const Request& usual, bool has_ids) {
  return {.model = checksum_of_model(model, adapter),
          .settings = checksum_of_settings(model, defaults, usual, has_ids),
          .day = day_for_template(model.text)};
}

}  // namespace shardlm::batch
