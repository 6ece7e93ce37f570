#include "serve/batch/fingerprint.h"

#include <array>
#include <charconv>
#include <ctime>
#include <span>

#include "base/checksum.h"
#include "formats/chat_template_file.h"
#include "runtime/model_checksum.h"

namespace shardlm::batch {
namespace {

namespace fs = std::filesystem;

uint32_t checksum_of_model(const OpenedModel& model, const std::optional<std::string>& adapter) {
  ModelChecksum checksum(model);
  checksum.add_text(model.text);
  checksum.add_file(model.text.find_template().value_or(""));
  if (adapter) checksum.add_adapter(*adapter);
  return static_cast<uint32_t>(checksum.value());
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
