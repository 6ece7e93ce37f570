#include "cli/reply_command.h"

#include <fmt/format.h>

#include "launch/output.h"

namespace shardlm {
namespace {

TpDecoder load_together(const Rank& rank, const OpenedModel& model, KvDemand demand) {
  // Rank 0 knows the demand only once its input has arrived, which may take any time.
  rank.communicator.broadcast_when_ready(std::as_writable_bytes(std::span(&demand, 1)), 0);
  DecoderSettings settings = model.settings_for(rank);
  settings.kv = demand;
  return model.load(rank, settings);
}

}  // namespace

void ReplyCommand::run(Launcher& launcher) {
  model_flags.open();
  launcher.run_job(*this, "");
}

std::string ReplyCommand::run_rank(const Rank& rank) {
  const OpenedModel model = model_flags.open(rank);
  if (rank.communicator.rank() == 0) {
    lead(rank, model);
    return "";
  }
  TpDecoder decoder = load_together(rank, model, {});
  while (decoder.step()) {
  }
  decoder.sync();
  return "";
}

void ReplyCommand::with_generator(
    const Rank& rank, const OpenedModel& model, KvDemand demand,
    const std::optional<Tokenizer>& tokenizer,
    const std::function<void(Generator& generator, int64_t context)>& work) {
  TpDecoder decoder = load_together(rank, model, demand);
  if (decoder.context() < std::min(model.spec.context, demand.most_pages * page_tokens)) {
    print_log(fmt::format("note: memory limits the context to {} of the model's {} tokens\n",
                          decoder.context(), model.spec.context));
  }
  Generator generator(decoder, tokenizer);
  work(generator, decoder.context());
  generator.finish();
  decoder.sync();
}

}  // namespace shardlm
