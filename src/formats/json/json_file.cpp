#include "formats/json/json_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <iterator>
#include <memory>
#include <nlohmann/json.hpp>
#include <system_error>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "formats/files/characters.h"

namespace shardlm {
namespace {

constexpr size_t max_text_bytes = 1024 * mebibyte;

InputError read_failure(const std::filesystem::path& path, int error) {
  if (error == ENOENT) return InputError("{}: no such file", path.string());
  if (error == EISDIR) return InputError("{}: is a folder, where a file is needed", path.string());
  return InputError("{}: cannot be read: {}", path.string(),
                    std::generic_category().message(error));
}

bool is_utf16(std::string_view text) {
  return text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF");
}

// "line 3, column 7" for the byte at `offset`. Columns count characters.
std::string describe_position(std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  const std::string_view line = before.substr(before.rfind('\n') + 1);
  const auto starts_character = [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; };
  return fmt::format("line {}, column {}", std::ranges::count(before, '\n') + 1,
                     std::ranges::count_if(line, starts_character) + 1);
}

// The library's message without its error number, its position, and the input that it quotes,
// which can be huge or binary.
std::string_view cause_in(std::string_view message) {
  for (const std::string_view marker : {"] ", " - "}) {
    const size_t found = message.find(marker);
    if (found != std::string_view::npos) message.remove_prefix(found + marker.size());
  }
  if (message.starts_with("invalid literal")) {
    return "unexpected text (JSON has no comments, single quotes, NaN or Infinity)";
  }
  return message.substr(0, std::min(message.find("; last read"), message.find(" parsing '")));
}

// Builds a value from the parser's events. The library's own builder has no depth limit, and takes
// time quadratic in an ordered object's size.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Builder(std::string_view text, std::string_view where, DuplicateKeys duplicates)
      : text_(text), where_(where), duplicates_(duplicates), open_(1) {}

  Json take() { return std::move(open_.front().items.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_array(size_t /*size*/) override { return open(); }
  bool start_object(size_t /*size*/) override { return open(); }
  bool end_array() override { return add(close().items); }

  bool key(string_t& name) override {
    Container& object = open_.back();
    const auto [entry, is_new] = object.member_of.try_emplace(name, object.members.size());
    if (is_new) {
      object.members.emplace_back(std::move(name), nullptr);
    } else if (duplicates_ == DuplicateKeys::refuse) {
      throw InputError("{}: the key {:.200} appears twice", where_, Json(name).dump());
    }
    object.current_member = entry->second;
    return true;
  }

  bool end_object() override {
    auto members = close().members;
    return add(Json::object_t(std::make_move_iterator(members.begin()),
                              std::make_move_iterator(members.end())));
  }

  bool parse_error(size_t bytes_read, const std::string& /*token*/,
                   const Json::exception& error) override {
    fail(std::max<size_t>(bytes_read, 1) - 1, cause_in(error.what()));
  }

  [[noreturn]] void fail(size_t offset, std::string_view cause) const {
    throw InputError("{}: not valid JSON at {}: {}", where_, describe_position(text_, offset),
                     cause);
  }

 private:
  // An array or object whose end has not come yet.
  struct Container {
    Json::array_t items;
    std::vector<std::pair<std::string, Json>> members;
    std::unordered_map<std::string, size_t> member_of;
    size_t current_member = 0;
  };

  bool open() {
    if (open_.size() > max_json_depth) {
      throw InputError("{}: JSON nested more than {} levels deep", where_, max_json_depth);
    }
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  bool add(Json value) {
    Container& parent = open_.back();
    if (parent.members.empty()) {
      parent.items.push_back(std::move(value));
    } else {
      parent.members[parent.current_member].second = std::move(value);
    }
    return true;
  }

  std::string_view text_;
  std::string_view where_;
  DuplicateKeys duplicates_;
  // The first holds the whole value as its only item.
  std::vector<Container> open_;
};

}  // namespace

bool has_entry(const std::filesystem::path& path) {
  std::error_code unreadable;
  return exists(symlink_status(path, unreadable));
}

std::string read_text_file(const std::filesystem::path& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"),
                                                             std::fclose);
  if (!file) throw read_failure(path, errno);

  std::string text;
  std::array<char, 65536> chunk{};
  while (std::feof(file.get()) == 0) {
    const size_t count = std::fread(chunk.data(), 1, chunk.size(), file.get());
    if (std::ferror(file.get()) != 0) throw read_failure(path, errno);
    if (text.size() + count > max_text_bytes) {
      throw InputError("{}: is larger than 1 GiB, the limit for a text file", path.string());
    }
    text.append(chunk.data(), count);
  }

  if (is_utf16(text)) throw InputError("{}: is UTF-16 text; save it as UTF-8", path.string());
  if (text.starts_with(utf8_byte_order_mark)) text.erase(0, utf8_byte_order_mark.size());
  return text;
}

Json parse_json(std::string_view text, std::string_view where, DuplicateKeys duplicates) {
  if (trim_start(text).empty()) {
    throw InputError("{}: is empty, where JSON is needed", where);
  }
  Builder builder(text, where, duplicates);
  // The parser would take it for the end of the text, and ignore what follows.
  const size_t zero = text.find('\0');
  if (zero != std::string_view::npos) builder.fail(zero, "a zero byte");
  Json::sax_parse(text, &builder);
  return builder.take();
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_text_file(path), path.string());
}

}  // namespace shardlm
