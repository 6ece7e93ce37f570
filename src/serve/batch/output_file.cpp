#include "serve/batch/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <nlohmann/json.hpp>
#include <system_error>
#include <thread>
#include <utility>

#include "formats/files/characters.h"
#include "formats/files/durable_file.h"
#include "formats/json/json_member.h"
#include "serve/batch/result.h"

namespace shardlm::batch {
namespace {

// The ranks of a job that was just killed may take a moment to let go.
constexpr double lock_patience_s = 2;
// A power cut loses no more work than this.
constexpr double sync_interval_s = 10;
constexpr size_t max_result_bytes = 1024 * mebibyte;

// A power cut may leave zeros in the place of what was not yet on the disk.
bool is_torn_result(std::string_view text) {
  text = text.substr(0, text.find_last_not_of('\0') + 1);
  return text.starts_with(job_result_start) || job_result_start.starts_with(text);
}

// Null if it is no JSON.
Json parse_result(const TextLine& line) {
  try {
    return parse_json(line.text, "");
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

void Tally::add_error(int64_t line, const std::string& message) {
  if (errors++ > 0 && error_line < line) return;
  error_line = line;
  error = message;
}

OutputFile::OutputFile(std::filesystem::path path, Earlier earlier, const PromptFile& input,
                       const Console& console)
    : path_(std::move(path)), input_(input) {
  const std::string name = path_.string();
  std::error_code absent;
  if (data_extension(path_) != lower_case(path_.extension().string())) {
    throw InputError("--output {}: results are not compressed. Name a file like results.jsonl",
                     name);
  }
  if (name == "-" || (exists(path_, absent) && !is_regular_file(path_, absent))) {
    throw InputError("--output {}: is not a regular file. Name one, or leave --output out to print",
                     name);
  }
  if (path_.has_parent_path()) create_directories(path_.parent_path(), absent);
  // Only now, as a folder on the way may be new.
  if (equivalent(path_, input.path(), absent)) {
    throw InputError("--output {}: is the input too. Name another file", name);
  }
  file_ = Descriptor(open(name.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  if (!file_.is_open()) {
    throw InputError("--output {}: cannot be written: {}", name, std::strerror(errno));
  }
  lock(console);
  if (earlier == Earlier::refuse && file_size(path_) > 0) {
    throw InputError(
        "--output {}: is not empty. Add --resume to go on with it, or --overwrite to replace it",
        name);
  }
}

void OutputFile::lock(const Console& console) const {
  for (const Stopwatch waited; flock(file_.number(), LOCK_EX | LOCK_NB) != 0;) {
    if (errno != EWOULDBLOCK) {
      return console.note("{} cannot be locked ({}), so see that no other job writes to it",
                          path_.string(), std::strerror(errno));
    }
    if (waited.seconds() > lock_patience_s) {
      throw InputError("--output {}: another job is writing to it. Stop it, or name another file",
                       path_.string());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

Tally OutputFile::resume(PromptLines& lines, Fingerprint& job,
                         const std::function<void(int64_t results)>& on_progress) {
  const auto refuse = [&](std::string_view cause, std::string_view remedy) {
    return InputError("--resume: {}. {}, or start again with --overwrite", cause, remedy);
  };
  const std::string name = path_.string();
  if (is_packed(path_)) throw refuse(name + " is compressed", "Unpack it");
  const DataText text(path_, {}, {});
  TextLines results(text, max_result_bytes);
  Tally tally;
  while (const std::optional<TextLine> result = results.next()) {
    if (!result->has_ending && is_torn_result(result->text)) break;
    const Json row = parse_result(*result);
    const std::string* spelled = find_string(row, "fingerprint");
    const auto made = spelled != nullptr ? Fingerprint::parse(*spelled) : std::nullopt;
    if (!made || !result->has_ending) {
      throw refuse(fmt::format("{}:{} is no result that this version of shardlm wrote", name,
                               result->number),
                   tally.results > 0 ? "Remove the lines from there on" : "Name another file");
    }
    if (made->model != job.model) {
      throw refuse(name + " was made with another model, adapter, tokenizer or template",
                   "Use the same");
    }
    if (made->settings != job.settings) {
      throw refuse(
          name + " was made with other settings",
          "Give the same sampling flags, --chat, --json, --weights, --kv and --max-context");
    }
    const std::optional<TextLine> line = lines.next();
    if (!line) {
      throw refuse(fmt::format("{} has more lines than {}", name, input_.path().string()),
                   "Give the same input");
    }
    if (made->line != static_cast<uint32_t>(checksum_of_line(*line))) {
      throw refuse(
          fmt::format("{} is not the line that {}:{} answers", input_.name_of_line(line->number),
                      name, result->number),
          fmt::format("Put that line back as it was, or remove the results from line {} on",
                      result->number));
    }
    job.day = made->day;
    if (const std::string* error = find_string(row, "error")) tally.add_error(line->number, *error);
    size_bytes_ = results.offset();
    on_progress(++tally.results);
  }
  return tally;
}

void OutputFile::append(std::string_view results) {
  if (!has_appended_ && ftruncate(file_.number(), size_bytes_) != 0) {
    throw WriteError(path_, {errno, std::generic_category()});
  }
  has_appended_ = true;
  size_bytes_ += std::ssize(results);
  write_all(file_.number(), std::as_bytes(std::span(results)), path_);
  if (since_sync_.seconds() > sync_interval_s) sync();
}

void OutputFile::sync() {
  if (fdatasync(file_.number()) != 0) throw WriteError(path_, {errno, std::generic_category()});
  since_sync_.lap();
  // An editor saves by replacing the file, and results would go on into the old one.
  struct stat own{};
  struct stat named{};
  const bool is_same = fstat(file_.number(), &own) == 0 && stat(path_.c_str(), &named) == 0 &&
                       own.st_dev == named.st_dev && own.st_ino == named.st_ino;
  if (has_appended_ && (!is_same || own.st_size != size_bytes_)) {
    throw InputError("{}: another program changed it during the job. Go on with --resume",
                     path_.string());
  }
}

}  // namespace shardlm::batch
