#include "runtime/merge.h"

#include <chrono>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "model/adapters/adapter.h"
#include "model/export/export.h"
#include "model/export/stochastic_rounding.h"
#include "model/parameters/ngram_tables.h"
#include "runtime/output_folder.h"
#include "runtime/parameter_progress.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm {
namespace {

// Other programs stop only at the ids that the config lists.
std::vector<int32_t> eos_ids_if_more(const TextFiles& text) {
  std::optional<Tokenizer> tokenizer;
  if (has_tokenizer(text.tokenizer_folder)) tokenizer = text.open_tokenizer();
  std::vector<int32_t> ids = read_reply_defaults(text, tokenizer).eos_ids;
  if (ids == read_generation_config(text.generation_folder).eos_ids) ids.clear();
  return ids;
}

ExportSettings export_settings(const OpenedModel& model, const std::filesystem::path& output) {
  ExportSettings settings = export_settings_for(model.text, model.name, output);
  settings.keeps_f32_vectors = model.spec.stored_dtype != DType::f32;
  settings.eos_ids = eos_ids_if_more(model.text);
  return settings;
}

}  // namespace

void save_merged_model(const ModelSettings& settings, const std::filesystem::path& output,
                       bool overwrite, const Console& console) {
  check_export_folder(settings.name.value_or(std::string(default_model)), output);
  check_export_folder(*settings.adapter, output);
  if (std::error_code ignored; exists(output, ignored) && !is_directory(output, ignored)) {
    throw InputError("--output: {} is not a folder", output.string());
  }
  const FolderLock lock(output, std::chrono::seconds(1), console);
  if (!overwrite && !lock.is_folder_empty()) {
    throw InputError("--output: {} is not empty; name another folder, or add --overwrite",
                     output.string());
  }
  OpenedModel model = settings.find(console);
  check_export_folder(model.folder, output);
  // A small change to a weight fits no narrower type.
  const DType dtype = activation_dtype(settings.weights.value_or(WeightFormat::f32));
  open_ngram_tables(model.folder, model.spec);
  auto merged =
      merge_adapter(open_checkpoint(model.folder, model.spec), model.spec, *settings.adapter);
  if (dtype == DType::bf16 &&
      (model.spec.stored_dtype != DType::f32 || needs_stochastic_rounding(model.folder))) {
    merged = rounded_stochastically(std::move(merged));
  }
  model.note_skipped_parts(console);
  export_model(export_settings(model, output), model.spec,
               *with_progress(std::move(merged), model.spec, "Merging", console), dtype);
  console.log(
      fmt::format("Saved the merged model in {}, as {}\n", output.string(), name_of(dtype)));
}

}  // namespace shardlm
