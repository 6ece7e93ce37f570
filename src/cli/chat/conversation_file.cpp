#include "cli/chat/conversation_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>

#include "base/error.h"
#include "formats/data/data_file.h"
#include "formats/files/durable_file.h"
#include "text/chat/chat_messages.h"

namespace shardlm {
namespace {

bool is_larger_than_a_row(const std::filesystem::path& path) {
  std::error_code error;
  const auto bytes = static_cast<int64_t>(file_size(path, error));
  return !error && bytes > max_row_bytes;
}

Json conversation_row(const Json& messages) {
  return {{"messages", messages}};
}

// Of its text, as a 0 that was read back is unsigned, and would hash otherwise.
size_t digest_of(const Json& row) {
  return std::hash<std::string>()(row.dump());
}

}  // namespace

std::filesystem::path typed_path(std::string_view name) {
  std::string path(name);
  if (name.size() > 2 && name.front() == name.back() && (name[0] == '\'' || name[0] == '"')) {
    path = name.substr(1, name.size() - 2);
  } else {
    for (size_t at = path.find("\\ "); at != std::string::npos; at = path.find("\\ ", at)) {
      path.erase(at, 1);
    }
  }
  const char* home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? home + path.substr(1) : path;
}

Json load_conversation(const std::filesystem::path& path) {
  if (is_larger_than_a_row(path)) {
    throw InputError("{}: is larger than {} MiB, the limit for a conversation", path.string(),
                     max_row_bytes / mebibyte);
  }
  const DataFile file(path);
  if (!file.is_plain_text() && file.size() > 1) {
    throw InputError("{}: has {} rows; put the one to load in a file of its own", path.string(),
                     file.size());
  }
  const DataRow row = file.is_plain_text() ? DataRow(TextRow()) : file.row(0);
  const auto* chat = std::get_if<ChatRow>(&row);
  if (chat == nullptr) {
    throw InputError(R"({}: is no conversation, which is JSON like {{"messages": [...]}})",
                     path.string());
  }
  if (chat->tools) throw InputError("{}: has tools, which chat cannot run", path.string());
  try {
    return normalize_messages(*chat->messages);
  } catch (const InputError& error) {
    throw InputError("{}: {}", path.string(), error.what());
  }
}

void save_conversation(const std::filesystem::path& path, const Json& messages) {
  const std::string line = conversation_row(messages).dump() + '\n';
  std::error_code error;
  const std::filesystem::path real = canonical(path, error);
  const bool replaces = !error;
  try {
    // Renaming would take no notice that the file is read-only.
    if (replaces && access(real.c_str(), W_OK) != 0) {
      throw WriteError(path, {errno, std::generic_category()});
    }
    DurableFile file(replaces ? real : path);
    if (replaces) {
      permissions(real.string().append(temporary_suffix), status(real, error).permissions(), error);
    }
    file.write(std::as_bytes(std::span(line)));
    file.publish();
  } catch (const WriteError& failure) {
    throw InputError("{}", failure.what());
  }
}

size_t conversation_digest(const Json& messages) {
  return digest_of(conversation_row(messages));
}

std::optional<size_t> digest_in_file(const std::filesystem::path& path) {
  std::error_code error;
  if (!exists(path, error)) return std::nullopt;
  if (!is_regular_file(path, error)) {
    throw InputError("{}: is {}; name a file", path.string(),
                     is_directory(path, error) ? "a folder" : "a device or a pipe");
  }
  if (file_size(path, error) == 0) return std::nullopt;
  try {
    return is_larger_than_a_row(path) ? 0 : digest_of(read_json_file(path));
  } catch (const InputError&) {
    return 0;
  }
}

}  // namespace shardlm
