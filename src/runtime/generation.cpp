#include "runtime/generation.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/error.h"
#include "formats/generation_config.h"
#include "formats/weights/tensor_names.h"
#include "runtime/drafting.h"

namespace shardlm {
namespace {

// Without --max-context, the server is refused for lack of memory only if it could not hold this.
constexpr int64_t least_context = 1024;
// Without --kv-memory, old prefixes take up the host's memory for this many tokens at least. A
// longer context gets as many beside it, for the requests between a conversation's turns.
constexpr int64_t kept_tokens = 32768;
// And for this many, a recurrent state and a window.
constexpr int64_t kept_prefixes = 32;

CacheSize cache_in_kv_memory(const ModelSpec& spec, DecoderSettings settings,
                             const ServingLimits& limits) {
  CacheCost cost;
  for (int rank = 0; rank < std::ssize(settings.shares); ++rank) {
    WeightLayout weights = lay_out_weights(spec, settings.format, settings.partition(rank));
    // A drafter's cache comes on top, so that --draft does not change the context.
    weights.prediction_head.reset();
    cost += cache_cost(weights);
  }
  settings.kv.least_tokens = limits.max_context.value_or(page_tokens);
  settings.kv.saved_prefixes = max_kv_pages;
  // Pages that no layer stores anything in would be without end.
  if (cost.page_bytes > 0) settings.kv.most_pages = max_kv_pages;
  const auto bytes = static_cast<int64_t>(*limits.kv_memory_mb * mebibyte);
  const CacheSize size = largest_cache(cost, settings.cache_range(spec), bytes);
  if (cost.bytes(size) > bytes) {
    throw InputError("--kv-memory {} is too little for {} tokens, which take {} MiB",
                     *limits.kv_memory_mb, settings.kv.least_tokens,
                     divide_up(cost.bytes(size), mebibyte));
  }
  return size;
}

}  // namespace

void note_short_context(const Rank& rank, const TpDecoder& decoder, int64_t wanted) {
  if (decoder.context() >= std::min(decoder.spec().context, wanted)) return;
  rank.console.note("memory limits the context to {} of the model's {} tokens", decoder.context(),
                    decoder.spec().context);
}

Request ReplySettings::request_for(const ReplyDefaults& config, float unsampled_temperature) const {
  Request request{
      .sampling = {.temperature = temperature.value_or(config.do_sample ? config.temperature
                                                                        : unsampled_temperature),
                   .top_k = top_k.value_or(config.top_k),
                   .top_p = top_p.value_or(config.top_p),
                   .min_p = min_p.value_or(config.min_p),
                   .repetition_penalty = repetition_penalty.value_or(config.repetition_penalty),
                   .presence_penalty = presence_penalty,
                   .frequency_penalty = frequency_penalty},
      .max_tokens = max_tokens ? max_tokens : config.max_new_tokens,
      .stop_strings = stop_strings.empty() ? config.stop_strings : stop_strings};
  if (!ignore_eos) stop_at_eos(request, config);
  return request;
}

Request ReplySettings::defaults_for(const TextFiles& files,
                                    const std::optional<Tokenizer>& tokenizer,
                                    const Console& console) const {
  const ReplyDefaults config = read_reply_defaults(files, tokenizer);
  Request request = request_for(config);
  for (const std::string& key : config.unsupported) {
    console.note("the model's generation setting {} is not applied", key);
  }
  if (!temperature && request.sampling.temperature == 0 && (top_k || top_p || min_p)) {
    console.note("this model is greedy by default; add --temperature to sample");
  }
  return request;
}

bool ReplySettings::has_stop_strings(const TextFiles& files) const {
  return !stop_strings.empty() ||
         !read_generation_config(files.generation_folder).stop_strings.empty();
}

uint64_t ReplySettings::next_seed() const {
  if (seed) return *seed;
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

void stop_at_eos(Request& request, const ReplyDefaults& defaults) {
  request.eos_ids = defaults.eos_ids;
  if (defaults.end_of_turn) request.stop_strings.push_back(*defaults.end_of_turn);
}

std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, const GuardedText& prompt,
                                   bool add_special_tokens, int64_t context) {
  size_t least = tokenizer.min_token_count(prompt.text);
  // Tokenizing a whole text takes some hundred times its memory.
  if (std::cmp_less_equal(least, context) && std::ssize(prompt.text) > mebibyte) {
    least = tokenizer.locate(prompt.text, add_special_tokens, context + 1, prompt.literal).size();
  }
  if (std::cmp_greater(least, context)) {
    throw InputError(
        "the prompt has at least {} tokens, but the context of {} is too short for it; shorten the "
        "prompt",
        least, context);
  }
  return tokenizer.encode(prompt.text, add_special_tokens, prompt.literal);
}

void lead_generation(const Rank& rank, const OpenedModel& model, const KvDemand& demand,
                     const std::optional<Tokenizer>& tokenizer,
                     const std::function<void(Generator& generator, int64_t context)>& work) {
  DecoderSettings settings = model.settings_for(rank);
  settings.kv = demand;
  TpDecoder decoder = model.load_when_ready(rank, settings);
  note_short_context(rank, decoder, demand.most_pages * page_tokens);
  const std::unique_ptr<Speculator> speculator = load_speculator(model, decoder);
  Generator generator(decoder, tokenizer, speculator.get());
  work(generator, decoder.context());
  generator.finish();
  decoder.sync();
}

void follow_generation(const Rank& rank, const OpenedModel& model) {
  TpDecoder decoder = model.load_when_ready(rank, model.settings_for(rank));
  while (decoder.step()) {
  }
  decoder.sync();
}

std::vector<std::string> identify_cached_bits(const OpenedModel& model, const TpDecoder& decoder) {
  const ModelSpec& spec = decoder.spec();
  std::string common =
      fmt::format("{:x} {} {} {} {} {} ", identify_program(), decoder.device().description(),
                  name_of(model.format), name_of(spec.kv_dtype.value()), spec.context,
                  spec.prediction_head.has_value());
  for (const Parameter& parameter : spec.parameters) {
    if (parameter.name.starts_with(prediction_head_prefix)) break;
    if (parameter.format) common += name_of(*parameter.format);
    common += ',';
  }
  std::vector<std::string> identities;
  identities.reserve(model.origins.size());
  for (const WeightOrigin origin : model.origins) {
    identities.push_back(fmt::format("{:x} {:x} {}", origin.place, origin.contents, common));
  }
  return identities;
}

TpDecoder load_for_serving(const Rank& rank, const OpenedModel& model,
                           const ServingLimits& limits) {
  DecoderSettings settings = model.settings_for(rank);
  settings.max_context = limits.max_context;
  const int64_t context = limits.max_context.value_or(model.spec.context);
  const int64_t kept_pages =
      divide_up(std::max(context + std::min(context, kept_tokens), kept_tokens), page_tokens);
  settings.kv = {
      .least_tokens = limits.max_context.value_or(std::min(context, least_context)),
      .most_pages = (settings.limits.sequences * divide_up(context, page_tokens)) + kept_pages,
      .saved_prefixes = kept_prefixes};
  if (rank.device.is_host()) settings.kv.idle_pages = kept_pages;
  if (limits.kv_memory_mb) settings.kv.exactly = cache_in_kv_memory(model.spec, settings, limits);
  Rank watched = rank;
  watched.console.logs_progress = true;
  return model.load(watched, settings);
}

}  // namespace shardlm
