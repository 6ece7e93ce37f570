#include "api/loaded_model.h"

#include <array>
#include <filesystem>
#include <string>

#include "api/boundary.h"
#include "comm/exchange.h"
#include "model/adapters/adapter.h"
#include "model/export/stochastic_rounding.h"
#include "model/families/family.h"

namespace shardlm::v1 {
namespace {

constexpr std::array formats{shardlm::WeightFormat::f32, shardlm::WeightFormat::bf16,
                             shardlm::WeightFormat::q8, shardlm::WeightFormat::q4};

shardlm::DecoderSettings for_engine(const DecoderSettings& settings, const ModelSpec& spec,
                                    const Member& member) {
  const int64_t context = settings.max_context.value_or(spec.context);
  check_range("stages", settings.stages, 1, member.communicator.size());
  check_range("max_batch_size", settings.max_batch_size, 1, 4096);
  check_range("max_context", context, 2, spec.context);

  const WeightFormat stored =
      spec.stored_dtype == DType::bf16 ? WeightFormat::bf16 : WeightFormat::f32;
  StepLimits limits = default_step_limits(member.device->is_host());
  limits.sequences = settings.max_batch_size;
  limits.tokens = std::max(limits.tokens, limits.sequences);
  const int64_t context_pages = divide_up(context, page_tokens);
  return {.format = choose("weights", settings.weights.value_or(stored), formats),
          .shares = member.shares,
          .limits = limits,
          .kv = {.least_tokens = settings.max_context.value_or(2),
                 .most_pages = limits.sequences * context_pages,
                 .idle_pages = context_pages,
                 .saved_prefixes = conversation_prefixes},
          .max_context = context,
          .stages = settings.stages};
}

std::string name_of_model(const DecoderSettings& settings) {
  if (!settings.model.empty() || settings.adapter.empty()) return settings.model;
  return find_base_model(settings.adapter).value_or("");
}

}  // namespace

LoadedModel::LoadedModel(Communicator& communicator, const DecoderSettings& settings)
    : member_(communicator, settings.ranks) {
  std::string name;
  agree(communicator, [&] { name = name_of_model(settings); });
  const std::filesystem::path folder = find_model_together(communicator, name, read_model_spec);
  ModelSpec spec;
  std::unique_ptr<ParameterSource> parameters;
  shardlm::DecoderSettings engine;
  agree(communicator, [&] {
    spec = read_model_spec(folder);
    engine = for_engine(settings, spec, member_);
    parameters = open_checkpoint(folder, spec);
    if (engine.format == shardlm::WeightFormat::bf16 && needs_stochastic_rounding(folder)) {
      parameters = rounded_stochastically(std::move(parameters));
    }
    std::optional<std::filesystem::path> adapter;
    if (!settings.adapter.empty()) {
      adapter = settings.adapter;
      parameters = attach_adapter(std::move(parameters), spec, *adapter);
    }
    text_files_ = find_text_files(folder, adapter);
  });
  // The decoder compares the other settings, and the models.
  check_same_settings(communicator,
                      fmt::format("max_context {}", settings.max_context.value_or(0)));
  decoder_ = std::make_unique<shardlm::TpDecoder>(*member_.device, communicator, std::move(spec),
                                                  *parameters, engine);
}

const Tokenizer& LoadedModel::tokenizer() {
  if (!tokenizer_) tokenizer_ = text_files_.open_tokenizer();
  return *tokenizer_;
}

const ChatTemplate& LoadedModel::chat_template() {
  if (!chat_template_) chat_template_ = text_files_.open_template();
  return *chat_template_;
}

shardlm::Sampling for_engine(const Sampling& sampling) {
  check_range("temperature", sampling.temperature, 0, 100);
  check_range("top_k", sampling.top_k, 0, 2e9);
  check_range("top_p", sampling.top_p, 0, 1);
  check_range("min_p", sampling.min_p, 0, 1);
  check_range("repetition_penalty", sampling.repetition_penalty, 0.001, 100);
  return {.temperature = sampling.temperature,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .repetition_penalty = sampling.repetition_penalty,
          .seed = sampling.seed};
}

}  // namespace shardlm::v1
