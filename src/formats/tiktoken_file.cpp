#include "formats/tiktoken_file.h"

#include <openssl/evp.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <ranges>
#include <string_view>
#include <system_error>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_file.h"

namespace shardlm {
namespace {

// Finding a token's merges takes time quadratic in its length.
constexpr size_t most_base64_bytes = 2048;

std::optional<std::string> decode_base64(std::string_view text) {
  const size_t letters = std::min(text.find('='), text.size());
  const size_t padding = text.size() - letters;
  if (text.empty() || text.size() > most_base64_bytes || padding > 2 ||
      text.find_first_not_of('=', letters) != std::string_view::npos) {
    return std::nullopt;
  }
  const std::vector<unsigned char> input(text.begin(), text.end());
  std::vector<unsigned char> bytes(input.size());
  const int size = EVP_DecodeBlock(bytes.data(), input.data(), static_cast<int>(input.size()));
  if (size <= 0) return std::nullopt;
  return std::string(bytes.begin(), bytes.begin() + static_cast<ptrdiff_t>(letters * 3 / 4));
}

struct RankedToken {
  std::string bytes;
  size_t rank = 0;
};

std::optional<RankedToken> read_ranked_token(std::string_view line) {
  line = trim(line);
  const size_t gap = std::min(line.find_first_of(" \t"), line.size());
  std::optional<std::string> bytes = decode_base64(line.substr(0, gap));
  const std::string_view digits = trim(line.substr(gap));
  size_t rank = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), rank);
  if (!bytes || error != std::errc() || end != digits.end()) return std::nullopt;
  return RankedToken{std::move(*bytes), rank};
}

// SentencePiece's file has control characters among its first bytes.
bool starts_as_text(const std::filesystem::path& file) {
  std::string start(16, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  return std::ranges::none_of(start, [](char byte) {
    return static_cast<unsigned char>(byte) < ' ' && !is_white_space(byte);
  });
}

}  // namespace

std::optional<std::filesystem::path> find_tiktoken_file(const std::filesystem::path& folder) {
  for (const std::string_view name : tiktoken_file_names) {
    std::filesystem::path file = folder / name;
    std::error_code unreadable;
    if (!is_regular_file(file, unreadable)) continue;
    if (name == tiktoken_file_names.front() || starts_as_text(file)) return file;
  }
  return std::nullopt;
}

std::vector<std::string> read_tiktoken_file(const std::filesystem::path& file) {
  const auto damaged = [&](const std::string& fault) {
    return InputError("{}: {}. It is damaged or is no file of tiktoken's, so download it again",
                      file.string(), fault);
  };
  const std::string text = read_text_file(file);
  std::map<size_t, std::string> by_rank;
  std::unordered_set<std::string> seen;
  size_t number = 0;
  for (const auto part : std::views::split(text, '\n')) {
    const std::string_view line(part.begin(), part.end());
    ++number;
    if (trim(line).empty()) continue;
    std::optional<RankedToken> token = read_ranked_token(line);
    if (!token) throw damaged(fmt::format("line {} is not a token in base64 and its rank", number));
    if (!seen.insert(token->bytes).second ||
        !by_rank.emplace(token->rank, std::move(token->bytes)).second) {
      throw damaged(fmt::format("line {} repeats a token or a rank", number));
    }
  }
  std::vector<std::string> tokens;
  for (auto& [rank, bytes] : by_rank) {
    if (rank != tokens.size())
      throw damaged(fmt::format("no token has the rank {}", tokens.size()));
    tokens.push_back(std::move(bytes));
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (seen.contains(std::string(1, static_cast<char>(byte)))) continue;
    throw damaged(fmt::format("the byte 0x{:02X} has no token", byte));
  }
  return tokens;
}

}  // namespace shardlm
