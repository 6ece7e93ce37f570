#include "train/data/dataset.h"

#include <algorithm>
#include <concepts>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "base/checksum.h"
#include "base/error.h"
#include "formats/data/data_file.h"
#include "text/chat/row_encoder.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

constexpr int64_t longest_default_row = 2048;
constexpr std::string_view unmixed_advice =
    "A run learns either from preferences or from other rows, so train on one after the other";

// FNV-1a, a number at a time.
uint32_t checksum_of_row(const TokenRow& row) {
  uint32_t sum = 2166136261U;
  for (const auto* numbers : {&row.ids, &row.labels}) {
    for (const int32_t number : *numbers)
      sum = (sum ^ static_cast<uint32_t>(number)) * 16777619U;
  }
  return sum;
}

// Loaded on first use, as rows of ids need none.
class LazyEncoder {
 public:
  LazyEncoder(std::filesystem::path model_folder, RowSettings settings)
      : model_folder_(std::move(model_folder)), settings_(std::move(settings)) {}

  const RowEncoder& get() const {
    const std::scoped_lock lock(mutex_);
    if (!encoder_)
      encoder_.emplace(model_folder_, settings_.chat_template, settings_.is_raw_text,
                       settings_.adapter_folder);
    return *encoder_;
  }

 private:
  std::filesystem::path model_folder_;
  RowSettings settings_;
  mutable std::mutex mutex_;
  mutable std::optional<RowEncoder> encoder_;
};

TokenRow token_row_of(const EncodedRow& encoded) {
  TokenRow row{
      .summary = {.spells_control_token = encoded.spells_control_token, .source = RowSource::text}};
  for (const auto [id, is_learned] : encoded.tokens) {
    row.ids.push_back(id);
    row.labels.push_back(is_learned ? id : ignored_label);
  }
  return row;
}

// Neighbouring windows of plain text share a passage, and each thread has neighbours of its own.
class PassageCache {
 public:
  using Key = std::pair<const DataFile*, int64_t>;

  std::shared_ptr<const TokenRow> find(Key key) const {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(recent_, key, &Entry::first);
    return found == recent_.end() ? nullptr : found->second;
  }

  std::shared_ptr<const TokenRow> add(Key key, TokenRow passage) {
    const std::scoped_lock lock(mutex_);
    if (recent_.size() == capacity) recent_.pop_back();
    return recent_.emplace_front(key, std::make_shared<TokenRow>(std::move(passage))).second;
  }

 private:
  using Entry = std::pair<Key, std::shared_ptr<const TokenRow>>;
  static constexpr size_t capacity = 256;

  mutable std::mutex mutex_;
  std::deque<Entry> recent_;
};

class FileRecords {
 public:
  FileRecords(const DataPaths::File& file, const LazyEncoder& encoder, PassageCache& passages,
              const ModelSpec& spec, const RowSettings& settings, const Unpacking& unpacking)
      : encoder_(encoder),
        passages_(passages),
        vocabulary_(spec.vocabulary),
        max_length_(choose_max_length(spec, settings)),
        file_(file.path, settings.columns, unpacking, file.is_shard) {
    if (is_empty()) return;
    if (file_.is_plain_text()) {
      is_raw_ = encoder_.get().is_raw(file_.passage(0));
      return;
    }
    const DataRow first = file_.row(0);
    has_pairs_ = is_pair(first);
    const auto* text = std::get_if<TextRow>(&first);
    if (text != nullptr && text->prompt.empty()) first_text_ = text->completion;
  }

  int64_t size() const {
    return file_.is_plain_text() ? divide_up(passage_starts_.back(), window_length())
                                 : file_.size();
  }

  bool is_empty() const { return file_.size() == 0; }
  bool has_pairs() const { return has_pairs_; }
  uint64_t checksum() const { return file_.checksum(); }

  int64_t passage_count() const { return file_.is_plain_text() ? file_.size() : 0; }

  int32_t count_passage(int64_t index) const {
    return static_cast<int32_t>(read_passage(index).ids.size());
  }

  void set_passage_tokens(std::span<const int32_t> counts) {
    for (const int32_t count : counts)
      passage_starts_.push_back(passage_starts_.back() + count);
  }

  // They have more than the maximum length if the record does.
  std::vector<TokenRow> read(int64_t index) const {
    if (file_.is_plain_text()) return {read_window(index)};
    DataRow saved = file_.row(index);
    try {
      if (is_pair(saved) != has_pairs_) {
        throw InputError(R"(this row {} "chosen" and "rejected", but the first {}. {})",
                         has_pairs_ ? "lacks" : "has", has_pairs_ ? "has them" : "does not",
                         unmixed_advice);
      }
      auto rows = std::visit([&](auto& kind) { return tokens_of(std::move(kind)); }, saved);
      for (const TokenRow& row : rows) {
        check_vocabulary(row.ids, "the token id");
        check_vocabulary(row.labels, "the label", ignored_label);
      }
      return rows;
    } catch (const InputError& error) {
      throw InputError("{}: {}", file_.where(index), error.what());
    }
  }

 private:
  static std::vector<TokenRow> tokens_of(IdsRow row) {
    const RowSource source = row.is_masked ? RowSource::masked_ids : RowSource::ids;
    return {TokenRow{std::move(row.ids), std::move(row.labels), {.source = source}}};
  }

  std::vector<TokenRow> tokens_of(const TextRow& row) const {
    const RowEncoder& encoder = encoder_.get();
    // One document among many cannot pass itself off as rendered.
    const bool is_raw = row.prompt.empty() ? encoder.is_raw(row.completion) &&
                                                 (!first_text_ || encoder.is_raw(*first_text_))
                                           : encoder.is_raw(row.prompt);
    return {token_row_of(encoder.encode(row, max_length_ + 1, is_raw))};
  }

  std::vector<TokenRow> tokens_of(const ChatRow& row) const {
    std::vector<TokenRow> rows;
    for (const EncodedRow& encoded : encoder_.get().encode(row, max_length_ + 1)) {
      rows.push_back(token_row_of(encoded));
    }
    return rows;
  }

  template <class Pair>
    requires std::same_as<Pair, TextPair> || std::same_as<Pair, ChatPair>
  std::vector<TokenRow> tokens_of(const Pair& pair) const {
    std::vector<TokenRow> rows;
    for (const EncodedRow& encoded : encoder_.get().encode(pair, max_length_ + 1)) {
      rows.emplace_back(token_row_of(encoded)).summary.source = RowSource::pair;
    }
    return rows;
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
    return std::max<int64_t>(1, max_length_ - std::ssize(encoder_.get().leading_ids()));
  }

  TokenRow read_passage(int64_t index) const {
    const std::string text = file_.passage(index);
    const RowEncoder& encoder = encoder_.get();
    try {
      TokenRow passage = token_row_of(encoder.encode_piece(text, index == 0, is_raw_));
      if (index + 1 == file_.size()) passage.ids.push_back(encoder.eos_id());
      check_vocabulary(passage.ids, "the token id");
      return passage;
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
    std::vector<int32_t> ids = encoder_.get().leading_ids();
    int64_t passage =
        std::ranges::upper_bound(passage_starts_, begin) - passage_starts_.begin() - 1;
    RowSummary summary{.source = RowSource::plain_text};
    for (; passage_starts_[passage] < end; ++passage) {
      std::shared_ptr<const TokenRow> tokens = passages_.find({&file_, passage});
      if (!tokens) tokens = passages_.add({&file_, passage}, read_passage(passage));
      summary.spells_control_token |= tokens->summary.spells_control_token;
      const int64_t start = passage_starts_[passage];
      invariant(std::ssize(tokens->ids) == passage_starts_[passage + 1] - start,
                "a passage has the tokens that were counted");
      const auto first = tokens->ids.begin();
      ids.insert(ids.end(), first + (std::max(begin, start) - start),
                 first + (std::min(end, passage_starts_[passage + 1]) - start));
    }
    return {.ids = ids, .labels = ids, .summary = summary};
  }

  const LazyEncoder& encoder_;
  PassageCache& passages_;
  int64_t vocabulary_;
  int64_t max_length_;
  DataFile file_;
  bool has_pairs_ = false;
  // That of the first row, if it is a row of `text`.
  std::optional<std::string> first_text_;

  bool is_raw_ = false;
  // The tokens before each passage, and then those of the whole text.
  std::vector<int64_t> passage_starts_{0};
};

class FileDataset final : public Dataset {
 public:
  FileDataset(const DataPaths& paths, const std::filesystem::path& model_folder,
              const ModelSpec& spec, const RowSettings& settings, const Unpacking& unpacking)
      : max_length_(choose_max_length(spec, settings)), encoder_(model_folder, settings) {
    // The export keeps the template, so it must be sound even if no row needs it.
    if (settings.chat_template)
      static_cast<void>(ChatTemplate(model_folder, settings.chat_template));
    std::string first_name;
    for (const DataPaths::File& file : paths.files) {
      const FileRecords& records =
          files_.emplace_back(file, encoder_, passages_, spec, settings, unpacking);
      if (records.is_empty()) {
        files_.pop_back();
        continue;
      }
      first_passages_.push_back(first_passages_.back() + records.passage_count());
      const std::string name = file.path;
      if (files_.size() == 1) first_name = name;
      if (records.has_pairs() == has_preferences()) continue;
      throw InputError(R"({} has rows of "chosen" and "rejected", but {} has others. {})",
                       records.has_pairs() ? name : first_name,
                       records.has_pairs() ? first_name : name, unmixed_advice);
    }
    if (files_.empty()) {
      throw InputError("{}: has no rows, nor has any other shard", paths.files.at(0).path.string());
    }
  }

  uint64_t checksum() const override {
    std::vector<uint64_t> checksums(files_.size());
    std::ranges::transform(files_, checksums.begin(), &FileRecords::checksum);
    return checksum_of(std::as_bytes(std::span(checksums)));
  }

  int64_t passage_count() const override { return first_passages_.back(); }

  int32_t count_passage(int64_t passage) const override {
    const auto file =
        std::ranges::upper_bound(first_passages_, passage) - first_passages_.begin() - 1;
    return files_.at(file).count_passage(passage - first_passages_[file]);
  }

  void set_passage_tokens(std::span<const int32_t> counts) override {
    invariant(std::ssize(counts) == passage_count() && size() == 0, "each passage is counted once");
    for (size_t file = 0; file < files_.size(); ++file) {
      files_[file].set_passage_tokens(
          counts.subspan(first_passages_[file], files_[file].passage_count()));
      starts_.push_back(starts_.back() + files_[file].size());
    }
  }

  int64_t size() const override { return starts_.back(); }
  int64_t max_length() const override { return max_length_; }
  bool has_preferences() const override { return files_.front().has_pairs(); }
  void load_tokenizer() const override { encoder_.get(); }

  std::vector<TokenRow> rows(int64_t record) const override {
    const auto file = std::ranges::upper_bound(starts_, record) - starts_.begin() - 1;
    std::vector<TokenRow> rows = files_.at(file).read(record - starts_[file]);
    for (TokenRow& row : rows) {
      cut_and_summarize(row);
      row.summary.continues_record = &row != &rows.front();
    }
    const auto has_no_targets = [](const TokenRow& row) { return row.summary.targets == 0; };
    if (has_preferences() && std::ranges::any_of(rows, has_no_targets)) {
      for (TokenRow& row : rows) {
        std::ranges::fill(row.labels, ignored_label);
        row.summary.targets = 0;
      }
    }
    return rows;
  }

 private:
  void cut_and_summarize(TokenRow& row) const {
    row.summary.was_cut = std::ssize(row.ids) > max_length_;
    row.ids.resize(std::min<size_t>(row.ids.size(), max_length_));
    row.labels.resize(row.ids.size());
    row.labels.front() = ignored_label;
    const auto ignored = std::ranges::count(row.labels, ignored_label);
    row.summary.tokens = static_cast<int32_t>(row.ids.size());
    row.summary.targets = static_cast<int32_t>(std::ssize(row.ids) - ignored);
    row.summary.checksum = checksum_of_row(row);
  }

  int64_t max_length_;
  LazyEncoder encoder_;
  PassageCache passages_;
  std::deque<FileRecords> files_;
  // The passages and the records before each file, and then those of all.
  std::vector<int64_t> first_passages_{0};
  std::vector<int64_t> starts_{0};
};

}  // namespace

void require_same_kind(const Dataset& training, const Dataset& evaluation) {
  if (training.has_preferences() == evaluation.has_preferences()) return;
  throw InputError(
      R"({} has rows of "chosen" and "rejected", but {} has others. Evaluate on rows of the kind )"
      "that is learned",
      training.has_preferences() ? "--data" : "--eval-data",
      training.has_preferences() ? "--eval-data" : "--data");
}

int64_t choose_max_length(const ModelSpec& spec, const RowSettings& settings) {
  const int64_t length = settings.max_length.value_or(std::min(spec.context, longest_default_row));
  if (length < 2 || length > spec.context) {
    throw InputError("--max-length is {}, but it must be from 2 to {}, the model's context", length,
                     spec.context);
  }
  return length;
}

std::unique_ptr<Dataset> index_dataset(const DataPaths& paths,
                                       const std::filesystem::path& model_folder,
                                       const ModelSpec& spec, const RowSettings& settings,
                                       const Unpacking& unpacking) {
  return std::make_unique<FileDataset>(paths, model_folder, spec, settings, unpacking);
}

std::unique_ptr<Dataset> open_dataset(std::span<const std::filesystem::path> paths,
                                      const std::filesystem::path& model_folder,
                                      const ModelSpec& spec, const RowSettings& settings) {
  std::unique_ptr<Dataset> data =
      index_dataset(find_data_files(paths, DataUse::training), model_folder, spec, settings, {});
  std::vector<int32_t> counts(data->passage_count());
  for (int64_t passage = 0; passage < data->passage_count(); ++passage)
    counts[passage] = data->count_passage(passage);
  data->set_passage_tokens(counts);
  return data;
}

}  // namespace shardlm
