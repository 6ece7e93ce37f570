#include "runtime/drafting.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "comm/exchange.h"
#include "formats/weights/tensor_names.h"
#include "formats/weights/weight_files.h"
#include "infer/agreement.h"
#include "infer/speculate/assistant_drafter.h"
#include "infer/speculate/draft_model.h"
#include "infer/speculate/head_drafter.h"
#include "model/families/family.h"
#include "model/gguf/gguf_parameters.h"

namespace shardlm {
namespace {

// With more replies than this, a step has little time to spare for drafts.
constexpr int64_t most_drafted_replies = 16;

static_assert(max_draft_tokens == short_step_tokens - 1, "drafts do not change a GPU's limits");

void open_own_head(OpenedModel& model) {
  if (model.has_random_weights ||
      !list_skipped_parts(model.folder).contains(prediction_head_part)) {
    return;
  }
  ModelSpec spec = add_prediction_head(model.folder, model.spec);
  if (!spec.prediction_head) return;
  std::unique_ptr<ParameterSource> head;
  try {
    head = open_prediction_head(model.folder, spec);
  } catch (const InputError& error) {
    // The replies are the same without it.
    model.head_fault = error.what();
    return;
  }
  if (spec.parameters.at(spec.embedding).format) {
    keep_gguf_formats(model.folder, spec, /*of_head=*/true);
  }
  model.spec = std::move(spec);
  model.parameters = with_prediction_head(std::move(model.parameters), std::move(head));
}

// Relatives may differ in a few special tokens, and in how they pad the vocabulary.
bool share_vocabulary(const OpenedModel& model, const OpenedModel& draft) {
  if (!has_tokenizer(model.text.tokenizer_folder) || !has_tokenizer(draft.text.tokenizer_folder)) {
    return model.spec.vocabulary == draft.spec.vocabulary;
  }
  const Tokenizer own = model.text.open_tokenizer();
  const Tokenizer other = draft.text.open_tokenizer();
  int64_t unlike = 0;
  for (int32_t id = 0; id < model.spec.vocabulary; ++id) {
    if (own.token_bytes(id, false) != other.token_bytes(id, false)) ++unlike;
  }
  return unlike <= model.spec.vocabulary / 100;
}

void attach_assistant(const std::filesystem::path& folder, WeightFormat format,
                      OpenedModel& model) {
  model.assistant_origin = identify_weights(folder, /*are_random=*/false);
  const size_t first = model.spec.parameters.size();
  model.spec = add_assistant(folder, std::move(model.spec));
  for (Parameter& parameter : std::span(model.spec.parameters).subspan(first)) {
    if (!parameter.is_vector) parameter.format = format;
  }
  if (format == WeightFormat::q4) {
    model.spec.parameters.at(model.spec.assistant.value().head).format = WeightFormat::q6;
  }
  model.parameters =
      with_prediction_head(std::move(model.parameters), open_assistant(folder, model.spec));
}

void open_draft_model(const ModelSettings& settings, const Console& console, bool on_host,
                      OpenedModel& model) {
  // Rounding costs a draft model far less acceptance than it saves time.
  const WeightFormat format = code_bits(model.format) <= 4 ? WeightFormat::q4 : WeightFormat::q8;
  try {
    const auto folder =
        model_folder(settings.draft, console, ModelFiles::all, vet_model_or_assistant);
    if (is_assistant(folder)) return attach_assistant(folder, format, model);
    model.draft_model = std::make_unique<OpenedModel>(ModelSettings{.name = settings.draft,
                                                                    .weights = format,
                                                                    .keeps_quantized_file = true,
                                                                    .context = settings.context}
                                                          .open(console, on_host));
  } catch (const InputError& error) {
    throw InputError("the draft model: {}", error.what());
  }
  if (!share_vocabulary(model, *model.draft_model)) {
    throw InputError(
        "the draft model {} has another vocabulary than {}; choose a smaller model of the same "
        "family",
        settings.draft, model.name);
  }
}

DecoderSettings draft_model_settings(const OpenedModel& draft, const DecoderSettings& target,
                                     int64_t pages) {
  DecoderSettings settings{.format = draft.format, .limits = target.limits};
  settings.kv = {.most_pages = pages,
                 .idle_pages = target.kv.idle_pages,
                 .most_sequences = std::min(target.kv.most_sequences, most_drafted_replies),
                 .saved_prefixes = std::min(target.kv.saved_prefixes, conversation_prefixes)};
  return settings;
}

}  // namespace

void open_drafters(const ModelSettings& settings, const Console& console, bool on_host,
                   OpenedModel& model) {
  if (settings.draft.empty()) {
    throw InputError("the draft is empty; give auto, off, lookup or a model");
  }
  // A GPU's rounding follows a product's rows, and loading the head must change no reply.
  model.spec.rounds_as_with_head =
      !on_host && !model.has_random_weights &&
      add_prediction_head(model.folder, model.spec).prediction_head.has_value();
  model.speculates = settings.draft != "off";
  if (!model.speculates || settings.draft == "lookup") return;
  if (settings.draft == "auto") return open_own_head(model);
  open_draft_model(settings, console, on_host, model);
}

ModelSpec keep_head_if_it_fits(const Rank& rank, const ModelSpec& spec,
                               const DecoderSettings& settings) {
  const int64_t heads =
      std::ranges::count(all_gather_values(rank.communicator, spec.has_drafter() ? 1 : 0), 1);
  if (heads == 0) return spec;
  ModelSpec bare = spec;
  bare.drop_drafter();
  const auto context_of = [&](const ModelSpec& model) {
    return std::min(
        settings.max_context.value_or(spec.context),
        agree_on_cache(rank.device, rank.communicator, model, settings).pages * page_tokens);
  };
  std::string_view reason = "some ranks cannot read it";
  if (spec.assistant && settings.stages > 1) {
    reason = "it reads the last layers' cache, and so needs --stages 1";
  } else if (heads == rank.communicator.size()) {
    const int64_t without = context_of(bare);
    try {
      if (context_of(spec) >= without) return spec;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the note says so.
    }
    reason = "memory is too short for it";
  }
  if (rank.is_first()) {
    rank.console.note("the {} will not draft: {}", spec.assistant ? "assistant" : "prediction head",
                      reason);
  }
  return bare;
}

RankMemory draft_model_memory(const OpenedModel& draft, const DecoderSettings& target,
                              bool on_host) {
  const DecoderSettings settings = draft_model_settings(draft, target, target.kv.most_pages);
  RankMemory memory = plan_rank_memory(draft.spec, lay_out_weights(draft.spec, draft.format, {}),
                                       settings.limits, on_host);
  const CacheSize most = settings.cache_range(draft.spec).most;
  memory.working_bytes +=
      memory.cache.bytes({0, std::min(most.pages, most.window_pages), most.states});
  memory.cache = {.page_bytes = memory.cache.page_bytes};
  return memory;
}

std::unique_ptr<Speculator> load_speculator(const OpenedModel& model, TpDecoder& decoder) {
  if (!model.speculates || decoder.communicator().rank() != 0) return nullptr;
  std::unique_ptr<DraftNetwork> network;
  if (const auto& draft = model.draft_model) {
    network = std::make_unique<DraftModel>(
        decoder, draft->spec, *draft->parameters,
        draft_model_settings(*draft, decoder.settings(), decoder.cache_size().pages));
  } else if (decoder.spec().prediction_head) {
    network = std::make_unique<HeadDrafter>(decoder);
  } else if (decoder.spec().assistant) {
    network = std::make_unique<AssistantDrafter>(decoder);
  }
  return std::make_unique<Speculator>(decoder, std::move(network));
}

}  // namespace shardlm
