#include "formats/gguf/header.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

namespace shardlm::gguf {
namespace {

constexpr int64_t most_header_bytes = 100'000'000;
constexpr uint64_t most_keys = 4096;
constexpr uint64_t most_tensors = 1 << 17;
constexpr uint64_t most_name_bytes = 256;
constexpr uint64_t most_text_bytes = 16 * mebibyte;
constexpr uint64_t most_list_items = 1 << 24;
// Enough for a value for each layer.
constexpr int64_t most_short_list_items = 4096;
constexpr uint64_t most_dimensions = 4;
// So that no count of bytes overflows.
constexpr uint64_t most_elements = uint64_t{1} << 48;
constexpr std::array<int64_t, 13> value_bytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

template <class Number>
Number number_at(std::string_view bytes) {
  std::array<char, sizeof(Number)> own{};
  bytes.copy(own.data(), own.size());
  return std::bit_cast<Number>(own);
}

double value_at(ValueType type, std::string_view bytes) {
  switch (type) {
    case ValueType::i8:
      return number_at<int8_t>(bytes);
    case ValueType::u16:
      return number_at<uint16_t>(bytes);
    case ValueType::i16:
      return number_at<int16_t>(bytes);
    case ValueType::u32:
      return number_at<uint32_t>(bytes);
    case ValueType::i32:
      return number_at<int32_t>(bytes);
    case ValueType::f32:
      return number_at<float>(bytes);
    case ValueType::u64:
      return static_cast<double>(number_at<uint64_t>(bytes));
    case ValueType::i64:
      return static_cast<double>(number_at<int64_t>(bytes));
    case ValueType::f64:
      return number_at<double>(bytes);
    default:
      return number_at<uint8_t>(bytes);
  }
}

Json json_at(ValueType type, std::string_view bytes) {
  // A double would round the multipliers of a hash.
  if (type == ValueType::i64 || (type == ValueType::u64 && number_at<int64_t>(bytes) >= 0)) {
    return number_at<int64_t>(bytes);
  }
  double value = value_at(type, bytes);
  if (!std::isfinite(value)) return fmt::to_string(value);
  if (type == ValueType::f32) {
    // So that 1e-5 reads as that, and not as 9.9999997e-06.
    const std::string shortest = fmt::to_string(static_cast<float>(value));
    std::from_chars(shortest.data(), shortest.data() + shortest.size(), value);
  }
  const bool is_whole =
      type != ValueType::f32 && type != ValueType::f64 && std::abs(value) < 0x1p62;
  return is_whole ? Json(static_cast<int64_t>(value)) : Json(value);
}

// Reads through a window, as a tokenizer's megabytes are mostly skipped. No count is trusted beyond
// the bytes that the file really has.
class HeaderCursor {
 public:
  explicit HeaderCursor(const BinaryFile& file, int64_t offset = 0)
      : file_(file), offset_(offset), window_end_(offset) {}

  int64_t offset() const { return offset_; }

  // It lasts until the next call.
  std::string_view take(int64_t count) {
    if (offset_ + count > window_end_) move_window(count);
    offset_ += count;
    return {window_.data() + (std::ssize(window_) - (window_end_ - offset_) - count),
            static_cast<size_t>(count)};
  }

  template <class Number>
  int64_t count(uint64_t most, std::string_view what) {
    const uint64_t number = number_at<Number>(take(sizeof(Number)));
    if (number > most) fail(fmt::format("{} is {}, and the limit is {}", what, number, most));
    return static_cast<int64_t>(number);
  }

  std::string_view text(uint64_t most_bytes, std::string_view what) {
    return take(count<uint64_t>(most_bytes, what));
  }

  ValueType value_type() {
    return static_cast<ValueType>(count<uint32_t>(value_bytes.size() - 1, "a value's type"));
  }

  [[noreturn]] void fail(std::string_view fault) const {
    throw InputError("{}: the GGUF header is damaged near byte {}: {}", file_.path().string(),
                     offset_, fault);
  }

 private:
  void move_window(int64_t count) {
    const int64_t end = offset_ + count;
    if (end > most_header_bytes) fail("it is longer than the limit of 100 MB");
    if (end > file_.size_bytes()) {
      throw TruncatedHeader("{}: is truncated, within its header; download it again",
                            file_.path().string());
    }
    window_end_ = std::min(file_.size_bytes(), std::max(end, offset_ + (mebibyte / 16)));
    window_.resize(window_end_ - offset_);
    file_.read(offset_, std::as_writable_bytes(std::span(window_)));
  }

  const BinaryFile& file_;
  int64_t offset_;
  std::string window_;
  int64_t window_end_;
};

void check_start(HeaderCursor& cursor, const std::filesystem::path& path, int64_t size_bytes) {
  if (size_bytes < std::ssize(magic) || cursor.take(std::ssize(magic)) != magic) {
    throw InputError(
        "{}: is a file, but not a GGUF file. Give one of those, or the folder that holds "
        "config.json and the weights",
        path.string());
  }
  const auto version = number_at<uint32_t>(cursor.take(4));
  if (version == 2 || version == 3) return;
  if (version != 0 && version % (1U << 24) == 0) {
    throw InputError("{}: is a big-endian GGUF file; use the little-endian one", path.string());
  }
  throw InputError("{}: has GGUF version {}, but only 2 and 3 are supported", path.string(),
                   version);
}

Json read_value(HeaderCursor& cursor, ValueType type) {
  if (type == ValueType::text) return cursor.text(most_text_bytes, "a string's length");
  const Json number = json_at(type, cursor.take(value_bytes.at(static_cast<size_t>(type))));
  return type == ValueType::flag ? Json(number != 0) : number;
}

// Returns a short list of numbers, with flags as 0 and 1, or else a text that describes it.
Json read_list(HeaderCursor& cursor, Header::List& list) {
  list.type = cursor.value_type();
  if (list.type == ValueType::list) cursor.fail("a list holds lists");
  list.count = cursor.count<uint64_t>(most_list_items, "a list's length");
  list.offset = cursor.offset();
  if (list.type == ValueType::text) {
    for (int64_t index = 0; index < list.count; ++index) {
      cursor.text(most_text_bytes, "a string's length");
    }
    return Json::object({{"strings", list.count}});
  }
  const int64_t each = value_bytes.at(static_cast<size_t>(list.type));
  const std::string_view bytes = cursor.take(list.count * each);
  if (list.count > most_short_list_items) return Json::object({{"numbers", list.count}});
  Json items = Json::array();
  for (int64_t index = 0; index < list.count; ++index) {
    items.push_back(json_at(list.type, bytes.substr(index * each)));
  }
  return items;
}

// Its bytes count from the end of the header.
std::pair<std::string, TensorEntry> read_entry(HeaderCursor& cursor,
                                               const std::filesystem::path& path) {
  const std::string name(cursor.text(most_name_bytes, "the length of a tensor's name"));
  TensorEntry entry;
  entry.shape.resize(cursor.count<uint32_t>(most_dimensions, "a tensor's number of dimensions"));
  int64_t elements = 1;
  for (int64_t& extent : std::views::reverse(entry.shape)) {
    extent = cursor.count<uint64_t>(most_elements / elements, "a tensor's extent");
    if (extent == 0) cursor.fail(printable(name) + " is empty");
    elements *= extent;
  }
  const auto number = number_at<uint32_t>(cursor.take(4));
  const TypeTraits* traits = find_type(number);
  if (traits == nullptr) {
    throw InputError(
        "{}: {} has the type {}, which is not supported; choose another of the model's files, such "
        "as Q4_K_M",
        path.string(), printable(name), name_of_type(number));
  }
  if (entry.shape.empty()) entry.shape = {1};
  if (entry.shape.back() % traits->block_columns != 0) {
    cursor.fail(
        fmt::format("the rows of {} are not whole {} blocks", printable(name), traits->name));
  }
  entry.type = traits->type;
  const int64_t first = cursor.count<uint64_t>(4 * most_elements, "a tensor's offset");
  entry.bytes = {first, first + traits->row_bytes(elements)};
  return {name, entry};
}

// Tensors that shared their bytes would let a small file ask for any amount of memory.
void check_places(const TensorEntries& tensors, int64_t alignment, const HeaderCursor& cursor) {
  std::vector<Range> places;
  for (const auto& [name, entry] : tensors) {
    if (entry.bytes.begin % alignment != 0) cursor.fail(printable(name) + " is not aligned");
    places.push_back(entry.bytes);
  }
  std::ranges::sort(places, {}, &Range::begin);
  const auto overlap = [](Range one, Range next) { return one.end > next.begin; };
  if (std::ranges::adjacent_find(places, overlap) != places.end()) {
    cursor.fail("two tensors overlap");
  }
}

// Ollama's files call Gemma 4's tokenizer SentencePiece, but their scores are only the ids.
void mend_tokenizer_model(Json& values) {
  const auto model = values.find("tokenizer.ggml.model");
  if (model != values.end() && *model == "llama" &&
      values.value("tokenizer.ggml.pre", Json()) == "gemma4") {
    *model = "gemma4";
  }
}

}  // namespace

Header::Header(const std::filesystem::path& path)
    : file_(std::make_shared<const BinaryFile>(path)) {
  HeaderCursor cursor(*file_);
  check_start(cursor, path, file_->size_bytes());
  const int64_t tensor_count = cursor.count<uint64_t>(most_tensors, "the number of tensors");
  const int64_t key_count = cursor.count<uint64_t>(most_keys, "the number of keys");

  Json values = Json::object();
  for (int64_t index = 0; index < key_count; ++index) {
    const std::string& key = keys_.emplace_back(cursor.text(most_name_bytes, "a key's length"));
    if (values.contains(key)) cursor.fail(printable(key) + " is there twice");
    const ValueType type = cursor.value_type();
    values[key] =
        type == ValueType::list ? read_list(cursor, lists_[key]) : read_value(cursor, type);
  }
  mend_tokenizer_model(values);
  metadata_ =
      JsonObject::parse(values.dump(-1, ' ', false, Json::error_handler_t::replace), path.string());

  for (int64_t index = 0; index < tensor_count; ++index) {
    const auto [place, is_new] = tensors_.insert(read_entry(cursor, path));
    if (!is_new) cursor.fail(printable(place->first) + " is there twice");
  }
  const int64_t alignment =
      metadata_.find<int64_t>("general.alignment", {1, 1 << 30}).value_or(default_alignment);
  check_places(tensors_, alignment, cursor);
  const int64_t start = round_up(cursor.offset(), alignment);
  for (auto& [name, entry] : tensors_) {
    entry.file = file_;
    entry.bytes = {start + entry.bytes.begin, start + entry.bytes.end};
  }
}

std::vector<std::string> Header::strings(std::string_view key) const {
  if (!metadata_.has(key)) return {};
  const auto list = lists_.find(key);
  if (list == lists_.end() || list->second.type != ValueType::text) {
    metadata_.fail(key, "must be a list of strings");
  }
  std::vector<std::string> items(list->second.count);
  HeaderCursor cursor(*file_, list->second.offset);
  for (std::string& item : items) {
    item = cursor.text(most_text_bytes, "a string's length");
  }
  return items;
}

std::vector<double> Header::numbers(std::string_view key) const {
  if (!metadata_.has(key)) return {};
  const auto list = lists_.find(key);
  if (list == lists_.end() || list->second.type == ValueType::text) {
    metadata_.fail(key, "must be a list of numbers");
  }
  const auto [type, count, offset] = list->second;
  std::vector<double> items(count);
  HeaderCursor cursor(*file_, offset);
  for (double& item : items) {
    item = value_at(type, cursor.take(value_bytes.at(static_cast<size_t>(type))));
    if (!std::isfinite(item)) metadata_.fail(key, "has a number that is not finite");
  }
  return items;
}

}  // namespace shardlm::gguf
