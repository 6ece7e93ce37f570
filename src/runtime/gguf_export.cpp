#include "runtime/gguf_export.h"

#include <chrono>
#include <system_error>

#include "base/shell_word.h"
#include "formats/gguf/config.h"
#include "formats/model_config.h"
#include "formats/weights/weight_files.h"
#include "model/adapters/adapter.h"
#include "model/export/stochastic_rounding.h"
#include "model/gguf/gguf_metadata.h"
#include "model/gguf/gguf_ngrams.h"
#include "model/parameters/ngram_tables.h"
#include "runtime/host_cpus.h"
#include "runtime/output_folder.h"
#include "runtime/parameter_progress.h"
#include "text/gguf_text.h"
#include "text/modelfile.h"

namespace shardlm {
namespace {

std::filesystem::path modelfile_beside(std::filesystem::path output) {
  return output.replace_extension(".Modelfile");
}

void check_gguf_output(const std::filesystem::path& output, bool overwrite) {
  std::error_code ignored;
  if (output.extension() != ".gguf" || is_directory(output, ignored)) {
    throw InputError("--output: {} must name a file that ends in .gguf", output.string());
  }
  for (const std::filesystem::path& file : {output, modelfile_beside(output)}) {
    if (overwrite || !has_entry(file)) continue;
    throw InputError("--output: {} exists; name another file, or add --overwrite", file.string());
  }
}

// Its weights lie just off the grid that they came from, and the nearest level would put them back.
bool is_tuned_from_quantized(const OpenedModel& model, const ModelSettings& settings) {
  return read_text_config(model.folder).is_set(gguf::from_quantized_key) &&
         (settings.adapter || !gguf::is_model_file(model.folder));
}

void note_gguf_limits(const OpenedModel& model, const ReplyDefaults& defaults,
                      const Console& console) {
  if (gguf_context(model.spec) < model.spec.context) {
    console.note(
        "llama.cpp has no sliding window for this family, so the file's context is that window, {} "
        "tokens",
        gguf_context(model.spec));
  }
  std::vector<std::string> texts = defaults.stop_strings;
  if (defaults.end_of_turn) texts.push_back(*defaults.end_of_turn);
  for (const std::string& text : texts) {
    console.note(
        "a reply ends at the text \"{}\", which a GGUF file cannot say; give it to "
        "llama.cpp as a stop string",
        printable(text));
  }
  model.note_skipped_parts(console);
}

std::unique_ptr<ParameterSource> open_exported(OpenedModel& model, const ModelSettings& settings,
                                               GgufFileType type) {
  std::unique_ptr<ParameterSource> source = open_checkpoint(model.folder, model.spec);
  open_ngram_tables(model.folder, model.spec);
  if (settings.adapter) source = merge_adapter(std::move(source), model.spec, *settings.adapter);
  const bool has_small_changes = (settings.adapter && model.spec.stored_dtype != DType::f32) ||
                                 needs_stochastic_rounding(model.folder);
  if (type == GgufFileType::bf16 && has_small_changes) {
    return rounded_stochastically(std::move(source));
  }
  return source;
}

}  // namespace

void export_gguf(const ModelSettings& settings, std::optional<GgufFileType> type,
                 const std::filesystem::path& output, bool overwrite, const Console& console) {
  check_gguf_output(output, overwrite);
  OpenedModel model = settings.find(console);
  for (const std::filesystem::path& own : list_weight_files(model.folder)) {
    if (std::error_code ignored; equivalent(own, output, ignored)) {
      throw InputError("--output: {} is the model itself; name another file", output.string());
    }
  }
  const bool is_bf16 = model.format == WeightFormat::bf16 && !settings.adapter;
  const GgufFileType chosen = type.value_or(is_bf16 ? GgufFileType::bf16 : GgufFileType::f16);
  std::unique_ptr<ParameterSource> source = open_exported(model, settings, chosen);
  std::vector<GgufTensor> tensors = plan_gguf_tensors(model.spec, chosen);
  const bool is_near_grid = is_tuned_from_quantized(model, settings);
  for (GgufTensor& tensor : tensors) {
    tensor.rounds_stochastically = is_near_grid;
  }
  // The header refuses a second one.
  std::optional<NgramTableSource> table;
  for (const LayerSpec& layer : model.spec.layers) {
    if (layer.ngrams) table.emplace(layer.ngrams->table);
  }
  if (table) tensors.push_back(table->plan(model.spec, chosen));
  const Tokenizer tokenizer = model.text.open_tokenizer();
  const ReplyDefaults defaults = read_reply_defaults(model.text, tokenizer);

  const auto modelfile =
      make_modelfile(output.filename().native(), model.text, tokenizer, defaults);

  gguf::HeaderWriter header;
  add_gguf_architecture(model.spec, header);
  header.add_text("general.name", output.stem().native());
  header.add_u32("general.file_type", static_cast<int64_t>(chosen));
  header.add_u32("general.quantization_version", 2);
  add_gguf_text(model.text, tokenizer, defaults, model.spec.vocabulary, header);
  const std::vector<RopeDivisors> divisors = gguf_rope_divisors(model.spec);
  for (const auto& [name, values] : divisors) {
    header.add_tensor(std::string(name), std::array{std::ssize(values)}, gguf::Type::f32);
  }
  for (const GgufTensor& tensor : tensors) {
    header.add_tensor(tensor.name(), tensor.shape(), tensor.type);
  }

  const FolderLock lock(absolute(output).parent_path(), std::chrono::seconds(1), console);
  check_gguf_output(output, overwrite);
  DurableFile file(output);
  const std::string start = header.finish();
  file.write(std::as_bytes(std::span(start)));
  for (const RopeDivisors& each : divisors) {
    write_aligned(std::as_bytes(std::span(each.values)), file);
  }
  // Reading the header back finds whatever the format cannot say.
  const std::filesystem::path unfinished = output.string().append(temporary_suffix);
  check_gguf_describes(model.spec, read_model_spec(unfinished));
  check_gguf_tokenizer(tokenizer, unfinished);
  note_gguf_limits(model, defaults, console);
  if (is_near_grid && chosen != GgufFileType::q8_0 && chosen != GgufFileType::q4_k_m) {
    console.note(
        "this model was tuned from a quantized file, so llama-quantize would round most of the "
        "tuning away; for a small file, export it with --type q8_0 or q4_k_m");
  }

  ThreadTeam team({.threads = static_cast<int>(HostCpus().allowed_cores().size())});
  source = with_progress(std::move(source), model.spec, "Exporting", console);
  for (const GgufTensor& tensor : tensors) {
    write_gguf_tensor(tensor, table && &tensor == &tensors.back() ? *table : *source, team, file);
  }
  file.publish();
  source.reset();
  console.log(fmt::format("Saved {}, as {}: {} MiB\n", output.string(), name_of(chosen),
                          divide_up(static_cast<int64_t>(file_size(output)), mebibyte)));
  if (modelfile) {
    write_durably(modelfile_beside(output), *modelfile);
    console.log(fmt::format("For Ollama: ollama create NAME -f {}\n",
                            shell_word(modelfile_beside(output).string())));
  } else if (model.text.find_template()) {
    console.note("the chat template has no form for Ollama; write a Modelfile with its TEMPLATE");
  }
}

}  // namespace shardlm
