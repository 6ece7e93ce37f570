#include "measure/dry_run.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/files/characters.h"
#include "text/tokenizer/tokenizer.h"
#include "train/data/batches.h"
#include "train/data/dataset.h"
#include "train/data/run_data.h"
#include "train/trainable.h"

namespace shardlm {
namespace {

constexpr int64_t rows_shown = 3;
constexpr std::string_view trained_begin = "⟦";
constexpr std::string_view trained_end = "⟧";

// Calls `visit` with the number of each record of this part of the data, until it returns false.
template <class Visit>
void for_each_record(const CheckedData& survey, const Visit& visit) {
  int64_t record = -1;
  for (int64_t row = 0; row < std::ssize(survey.summary.rows); ++row) {
    if (survey.summary.rows[row].continues_record) continue;
    ++record;
    if (survey.has_row(row) && !visit(record)) return;
  }
}

// The members of an object.
void write_json_members(const CheckedData& survey, const TextSink& write) {
  const DataTotals& totals = survey.totals;
  if (survey.dataset->has_preferences()) write(fmt::format(R"("pairs":{},)", totals.rows / 2));
  write(fmt::format(
      R"("rows":{},"tokens":{},"targets":{},"cut_rows":{},"rows_without_targets":{},"data":[)",
      totals.rows, totals.tokens, totals.targets, totals.cut_rows, totals.rows_without_targets));
  std::string_view separator;
  for_each_record(survey, [&](int64_t record) {
    for (const TokenRow& row : survey.dataset->rows(record)) {
      write(fmt::format(R"({}{{"input_ids":[{}],"labels":[{}]}})", separator,
                        fmt::join(row.ids, ","), fmt::join(row.labels, ",")));
      separator = ",";
    }
    return true;
  });
  write("]");
}

// Leaves nothing that a terminal would act on, or that could be taken for one of our marks.
std::string escaped(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text.front());
    size_t size = 1;
    if (lead == '\n') {
      shown += "\\n\n";
    } else if (lead < 0x20 || lead == 0x7F) {
      shown += lead == '\t' ? "\\t" : fmt::format("\\x{:02x}", lead);
    } else if (lead == 0xC2 && text.size() > 1 && static_cast<unsigned char>(text[1]) < 0xA0) {
      shown += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[1]));
      size = 2;
    } else if (text.starts_with(trained_begin) || text.starts_with(trained_end)) {
      shown += text.starts_with(trained_begin) ? "\\u27e6" : "\\u27e7";
      size = trained_begin.size();
    } else {
      shown += text.front();
    }
    text.remove_prefix(size);
  }
  return shown;
}

class RowFormatter {
 public:
  RowFormatter(const std::filesystem::path& model_folder, bool has_color) : has_color_(has_color) {
    if (has_tokenizer(model_folder)) tokenizer_.emplace(model_folder);
  }

  // A token's text depends on those before it, so each run's is cut from the whole row's.
  std::string format(const TokenRow& row) const {
    const std::string whole = text_of(row.ids);
    std::string shown;
    size_t done = 0;
    for (auto run = row.labels.begin(); run != row.labels.end();) {
      const bool is_trained = *run != ignored_label;
      run = std::find_if(run, row.labels.end(),
                         [&](int32_t label) { return (label != ignored_label) != is_trained; });
      const std::string so_far = text_of(std::span(row.ids).first(run - row.labels.begin()));
      const size_t end = std::max(done, common_start(whole, so_far));
      const std::string text = escaped(std::string_view(whole).substr(done, end - done));
      shown += is_trained ? marked(text) : text;
      done = end;
    }
    return shown.ends_with('\n') ? shown : shown + '\n';
  }

  std::string marked(std::string_view text) const {
    return fmt::format("{}{}{}{}{}", has_color_ ? "\x1b[32m" : "", trained_begin, text, trained_end,
                       has_color_ ? "\x1b[0m" : "");
  }

 private:
  std::string text_of(std::span<const int32_t> ids) const {
    if (tokenizer_) return tokenizer_->decode_with_special_tokens(ids);
    return fmt::format("{}", fmt::join(ids, " "));
  }

  std::optional<Tokenizer> tokenizer_;
  bool has_color_;
};

void write_first_rows(const CheckedData& survey, const RowFormatter& formatter,
                      const TextSink& write) {
  write(fmt::format("The loss falls on the tokens {}.\n", formatter.marked("in brackets")));
  int64_t shown = 0;
  for_each_record(survey, [&](int64_t record) {
    for (const TokenRow& row : survey.dataset->rows(record)) {
      const RowSummary& summary = row.summary;
      ++shown;
      const bool is_pair = summary.source == RowSource::pair;
      const std::string title = is_pair
                                    ? fmt::format("Pair {}, {}", record + 1,
                                                  summary.continues_record ? "rejected" : "chosen")
                                    : fmt::format("Row {}", shown);
      write(fmt::format("\n--- {}: {} tokens, {} trained{}{}\n{}", title, summary.tokens,
                        summary.targets, summary.was_cut ? ", cut" : "",
                        summary.continues_record && !is_pair ? ", of the same conversation" : "",
                        formatter.format(row)));
    }
    return shown < rows_shown;
  });
}

std::string total_line(std::string_view name, int64_t value) {
  return fmt::format("  {:<28}{:>12}\n", name, value);
}

std::string describe_totals(const CheckedData& survey) {
  const DataTotals& totals = survey.totals;
  return fmt::format("\n{}\n", escaped(survey.name)) +
         (survey.dataset->has_preferences() ? total_line("Pairs", totals.rows / 2) : "") +
         total_line("Rows", totals.rows) + total_line("Tokens", totals.tokens) +
         total_line("Targets (trained tokens)", totals.targets) +
         total_line(fmt::format("Rows cut to {} tokens", survey.dataset->max_length()),
                    totals.cut_rows) +
         total_line("Rows with no targets", totals.rows_without_targets);
}

}  // namespace

void write_dry_run(const TrainingJob& job, DryRunStyle style, const TextSink& write,
                   const Console& console) {
  const TrainSettings& settings = job.settings;
  const ModelSpec spec = read_training_spec(job.model_folder, settings);
  const auto [training, evaluation] = check_run_data(job, spec, nullptr, console.on_notice());
  const int64_t max_length = training.dataset->max_length();
  const int64_t steps =
      BatchOrder(training.summary.rows, settings.batches, max_length, training.is_left_out)
          .steps_per_epoch();

  if (style == DryRunStyle::json) {
    write(fmt::format(R"({{"max_length":{},"steps_per_epoch":{},)", max_length, steps));
    write_json_members(training, write);
    if (evaluation) {
      write(R"(,"eval":{)");
      write_json_members(*evaluation, write);
      write("}");
    }
    write("}\n");
    return;
  }
  write_first_rows(training,
                   RowFormatter(job.text().tokenizer_folder, style == DryRunStyle::colored), write);
  write(describe_totals(training) + total_line("Steps in an epoch", steps));
  if (evaluation) write(describe_totals(*evaluation));
}

}  // namespace shardlm
