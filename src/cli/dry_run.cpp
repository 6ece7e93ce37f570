#include "cli/dry_run.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/output.h"
#include "formats/characters.h"
#include "model/family.h"
#include "text/tokenizer.h"
#include "train/batches.h"
#include "train/dataset.h"

namespace shardlm {
namespace {

constexpr int64_t rows_shown = 3;
constexpr std::string_view trained_begin = "⟦";
constexpr std::string_view trained_end = "⟧";

struct DataSurvey {
  std::unique_ptr<Dataset> data;
  std::vector<RowSummary> rows;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t cut_rows = 0;
  int64_t rows_without_targets = 0;
};

DataSurvey survey_of(const std::filesystem::path& file, const std::filesystem::path& model_folder,
                     const ModelSpec& spec, const RowSettings& settings) {
  DataSurvey survey{.data = open_dataset(file, model_folder, spec, settings)};
  survey.rows.reserve(survey.data->size());
  for (int64_t index = 0; index < survey.data->size(); ++index) {
    const RowSummary& row = survey.rows.emplace_back(survey.data->summary(index));
    survey.tokens += row.tokens;
    survey.targets += row.targets;
    survey.cut_rows += row.was_cut ? 1 : 0;
    survey.rows_without_targets += row.targets == 0 ? 1 : 0;
  }
  return survey;
}

// The members of an object. The rows are written one by one, since there may be any number.
void print_json_members(const DataSurvey& survey) {
  print_output(fmt::format(
      R"("rows":{},"tokens":{},"targets":{},"cut_rows":{},"rows_without_targets":{},"data":[)",
      survey.rows.size(), survey.tokens, survey.targets, survey.cut_rows,
      survey.rows_without_targets));
  for (int64_t index = 0; index < survey.data->size(); ++index) {
    const TokenRow row = survey.data->row(index);
    print_output(fmt::format(R"({}{{"input_ids":[{}],"labels":[{}]}})", index == 0 ? "" : ",",
                             fmt::join(row.ids, ","), fmt::join(row.labels, ",")));
  }
  print_output("]");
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

class RowPrinter {
 public:
  explicit RowPrinter(const std::filesystem::path& model_folder) {
    if (has_tokenizer(model_folder)) tokenizer_.emplace(model_folder);
    const char* no_color = std::getenv("NO_COLOR");
    has_color_ = isatty(STDOUT_FILENO) == 1 && (no_color == nullptr || *no_color == '\0');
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
  bool has_color_ = false;
};

void print_first_rows(const DataSurvey& survey, const RowPrinter& printer) {
  print_output(fmt::format("The loss falls on the tokens {}.\n", printer.marked("in brackets")));
  for (int64_t index = 0; index < std::min(rows_shown, survey.data->size()); ++index) {
    const RowSummary& row = survey.rows[index];
    print_output(fmt::format("\n--- Row {}: {} tokens, {} trained{}\n{}", index + 1, row.tokens,
                             row.targets, row.was_cut ? ", cut" : "",
                             printer.format(survey.data->row(index))));
  }
}

void print_total(std::string_view name, int64_t value) {
  print_output(fmt::format("  {:<28}{:>12}\n", name, value));
}

void print_totals(const std::filesystem::path& file, const DataSurvey& survey) {
  print_output(fmt::format("\n{}\n", escaped(file.string())));
  print_total("Rows", survey.data->size());
  print_total("Tokens", survey.tokens);
  print_total("Targets (trained tokens)", survey.targets);
  print_total(fmt::format("Rows cut to {} tokens", survey.data->max_length()), survey.cut_rows);
  print_total("Rows with no targets", survey.rows_without_targets);
}

}  // namespace

void print_dry_run(const std::filesystem::path& model_folder, const TrainSettings& settings,
                   bool json) {
  const ModelSpec spec = read_model_spec(model_folder);
  const DataSurvey training = survey_of(settings.data, model_folder, spec, settings.rows);
  std::optional<DataSurvey> evaluation;
  if (settings.eval_data) {
    evaluation = survey_of(*settings.eval_data, model_folder, spec, settings.rows);
  }
  const int64_t max_length = training.data->max_length();
  const int64_t steps = BatchOrder(training.rows, settings.batches, max_length).steps_per_epoch();

  if (json) {
    print_output(fmt::format(R"({{"max_length":{},"steps_per_epoch":{},)", max_length, steps));
    print_json_members(training);
    if (evaluation) {
      print_output(R"(,"eval":{)");
      print_json_members(*evaluation);
      print_output("}");
    }
    print_output("}\n");
    return;
  }
  print_first_rows(training, RowPrinter(model_folder));
  print_totals(settings.data, training);
  print_total("Steps in an epoch", steps);
  if (evaluation) print_totals(*settings.eval_data, *evaluation);
}

}  // namespace shardlm
