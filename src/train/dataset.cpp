#include "train/dataset.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "base/error.h"
#include "formats/data_file.h"
#include "text/row_encoder.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

constexpr int64_t longest_default_row = 2048;

// FNV-1a, a number at a time.
uint32_t checksum_of(const TokenRow& row) {
  uint32_t sum = 2166136261U;
  for (const auto* numbers : {&row.ids, &row.labels}) {
    for (const int32_t number : *numbers)
      sum = (sum ^ static_cast<uint32_t>(number)) * 16777619U;
  }
  return sum;
}

class FileDataset final : public Dataset {
 public:
  FileDataset(const std::filesystem::path& file, std::filesystem::path model_folder,
              const ModelSpec& spec, const RowSettings& settings)
      : model_folder_(std::move(model_folder)),
        template_file_(settings.chat_template),
        vocabulary_(spec.vocabulary),
        max_length_(choose_max_length(spec, settings)),
        file_(file) {
    // The export keeps the template, so it must be sound even if no row needs it.
    if (template_file_) static_cast<void>(ChatTemplate(model_folder_, template_file_));
    if (file_.is_plain_text()) count_passages();
  }

  int64_t size() const override {
    return file_.is_plain_text() ? divide_up(passage_starts_.back(), window_length())
                                 : file_.size();
  }

  int64_t max_length() const override { return max_length_; }

  TokenRow row(int64_t index) const override { return cut(read(index)); }

  RowSummary summary(int64_t index) const override {
    TokenRow whole = read(index);
    const bool was_cut = std::ssize(whole.ids) > max_length_;
    const TokenRow kept = cut(std::move(whole));
    const auto ignored = std::ranges::count(kept.labels, ignored_label);
    return {.tokens = static_cast<int32_t>(kept.ids.size()),
            .targets = static_cast<int32_t>(std::ssize(kept.ids) - ignored),
            .checksum = checksum_of(kept),
            .was_cut = was_cut};
  }

 private:
  const RowEncoder& encoder() const {
    const std::scoped_lock lock(encoder_mutex_);
    if (!encoder_) encoder_.emplace(model_folder_, template_file_);
    return *encoder_;
  }

  TokenRow cut(TokenRow row) const {
    row.ids.resize(std::min<size_t>(row.ids.size(), max_length_));
    row.labels.resize(row.ids.size());
    row.labels.front() = ignored_label;
    return row;
  }

  // It has more than the maximum length if the row does.
  TokenRow read(int64_t index) const {
    if (file_.is_plain_text()) return read_window(index);
    DataRow saved = file_.row(index);
    try {
      TokenRow row = std::visit([&](auto& kind) { return tokens_of(std::move(kind)); }, saved);
      check_vocabulary(row.ids, "the token id");
      check_vocabulary(row.labels, "the label", ignored_label);
      return row;
    } catch (const InputError& error) {
      throw InputError("{}: {}", file_.where(index), error.what());
    }
  }

  static TokenRow tokens_of(IdsRow row) {
    return {.ids = std::move(row.ids), .labels = std::move(row.labels)};
  }

  template <class Row>
  TokenRow tokens_of(const Row& saved) const {
    TokenRow row;
    for (const auto [id, is_learned] : encoder().encode(saved, max_length_ + 1)) {
      row.ids.push_back(id);
      row.labels.push_back(is_learned ? id : ignored_label);
    }
    return row;
  }

  void check_vocabulary(std::span<const int32_t> ids, std::string_view what,
                        std::optional<int32_t> exception = std::nullopt) const {
    for (const int32_t id : ids) {
      if ((id >= 0 && id < vocabulary_) || id == exception) continue;
      throw InputError("{} {} is outside the model's vocabulary, 0 to {}{}", what, id,
                       vocabulary_ - 1, exception ? "; -100 leaves a token out of the loss" : "");
    }
  }

  // Plain text is one run of tokens with an EOS at its end. A row is a window of it, after what the
  // tokenizer starts every text with.
  int64_t window_length() const {
    return std::max<int64_t>(1, max_length_ - std::ssize(encoder().leading_ids()));
  }

  void count_passages() {
    passage_starts_.push_back(0);
    for (int64_t index = 0; index < file_.size(); ++index) {
      passage_starts_.push_back(passage_starts_.back() + std::ssize(read_passage(index)));
    }
  }

  std::vector<int32_t> read_passage(int64_t index) const {
    const std::string text = file_.passage(index);
    const RowEncoder& text_encoder = encoder();
    try {
      std::vector<int32_t> ids = text_encoder.encode_piece(text, index == 0);
      if (index + 1 == file_.size()) ids.push_back(text_encoder.eos_id());
      check_vocabulary(ids, "the token id");
      return ids;
    } catch (const InputError& error) {
      const std::string_view valid(text.data(), valid_utf8_size(text));
      if (valid.size() == text.size()) throw InputError("{}: {}", file_.where(index), error.what());
      throw InputError("{}: is not valid UTF-8; save the file as UTF-8",
                       file_.where(index, std::ranges::count(valid, '\n')));
    }
  }

  TokenRow read_window(int64_t index) const {
    const int64_t begin = index * window_length();
    const int64_t end = std::min(begin + window_length(), passage_starts_.back());
    std::vector<int32_t> ids = encoder().leading_ids();
    int64_t passage =
        std::ranges::upper_bound(passage_starts_, begin) - passage_starts_.begin() - 1;
    const std::scoped_lock lock(passage_mutex_);
    for (; passage_starts_[passage] < end; ++passage) {
      if (passage != last_passage_) last_passage_ids_ = read_passage(passage);
      last_passage_ = passage;
      const int64_t start = passage_starts_[passage];
      const auto first = last_passage_ids_.begin();
      ids.insert(ids.end(), first + (std::max(begin, start) - start),
                 first + (std::min(end, passage_starts_[passage + 1]) - start));
    }
    return {.ids = ids, .labels = ids};
  }

  std::filesystem::path model_folder_;
  std::optional<std::filesystem::path> template_file_;
  int64_t vocabulary_;
  int64_t max_length_;
  DataFile file_;

  mutable std::mutex encoder_mutex_;
  mutable std::optional<RowEncoder> encoder_;

  // The tokens before each passage, and then those of the whole text.
  std::vector<int64_t> passage_starts_;
  // Neighbouring rows share a passage.
  mutable std::mutex passage_mutex_;
  mutable int64_t last_passage_ = -1;
  mutable std::vector<int32_t> last_passage_ids_;
};

}  // namespace

int64_t choose_max_length(const ModelSpec& spec, const RowSettings& settings) {
  const int64_t length = settings.max_length.value_or(std::min(spec.context, longest_default_row));
  if (length < 2 || length > spec.context) {
    throw InputError("--max-length is {}, but it must be from 2 to {}, the model's context", length,
                     spec.context);
  }
  return length;
}

std::unique_ptr<Dataset> open_dataset(const std::filesystem::path& file,
                                      const std::filesystem::path& model_folder,
                                      const ModelSpec& spec, const RowSettings& settings) {
  return std::make_unique<FileDataset>(file, model_folder, spec, settings);
}

}  // namespace shardlm
