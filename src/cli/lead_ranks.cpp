#include "cli/lead_ranks.h"

#include <fmt/format.h>

namespace shardlm {
namespace {

TpDecoder load_together(const Rank& rank, const OpenedModel& model, KvDemand demand) {
  // Rank 0 knows the demand only once its input has arrived, which may take any time.
  rank.communicator.broadcast_when_ready(std::as_writable_bytes(std::span(&demand, 1)), 0);
  DecoderSettings settings = model.settings_for(rank);
  settings.kv = demand;
  return model.load(rank, settings);
}

std::string counted(int count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace

void lead_ranks(const Rank& rank, const OpenedModel& model, KvDemand demand,
                const std::optional<Tokenizer>& tokenizer,
                const std::function<void(Generator& generator, int64_t context)>& work) {
  TpDecoder decoder = load_together(rank, model, demand);
  Generator generator(decoder, tokenizer);
  work(generator, decoder.context());
  generator.finish();
  decoder.sync();
}

void follow_lead(const Rank& rank, const OpenedModel& model) {
  TpDecoder decoder = load_together(rank, model, {});
  while (decoder.step()) {
  }
  decoder.sync();
}

std::string describe_job(const Rank& rank, WeightFormat format) {
  const std::string threads =
      rank.device.is_host() ? " x " + counted(rank.placement.threads, "thread") : "";
  return fmt::format("{}{}, {}, {}", counted(rank.communicator.size(), "rank"), threads,
                     rank.device.description(), name_of(format));
}

}  // namespace shardlm
