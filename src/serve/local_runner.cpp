#include "serve/local_runner.h"

#include <algorithm>
#include <set>
#include <utility>

#include "serve/prefixes/store.h"

namespace shardlm::serve {
namespace {

using namespace std::chrono_literals;

RankShard shard_of(const ModelSpec& spec, WeightFormat format, const Partition& partition,
                   CacheSize cache) {
  const WeightLayout weights = lay_out_weights(spec, format, partition);
  RankShard shard{.layers = weights.layer_range,
                  .weights_bytes = weights.bytes,
                  .kv_cache_bytes = lay_out_kv_cache(weights, cache).bytes};
  if (partition.stage == 0) {
    shard.vocabulary_rows = weights.outer.head.outputs.share(partition.rank);
  }
  if (weights.layers.empty()) return shard;
  if (const AttentionWeights* attention = weights.first_attention()) {
    shard.query_heads = attention->query_heads;
    shard.kv_heads = attention->kv_heads;
  }
  shard.mlp_rows = weights.layers.front().mlp_hidden().share(partition.rank);
  return shard;
}

std::vector<RankShard> shards_of(const TpDecoder& decoder) {
  const DecoderSettings& settings = decoder.settings();
  std::vector<RankShard> shards(settings.shares.size());
  for (int rank = 0; rank < std::ssize(shards); ++rank) {
    shards[rank] =
        shard_of(decoder.spec(), settings.format, settings.partition(rank), decoder.cache_size());
  }
  return shards;
}

EngineInfo info_of(const TpDecoder& decoder) {
  const ModelSpec& spec = decoder.spec();
  return {.vocabulary = spec.vocabulary,
          .context = decoder.context(),
          .layers = std::ssize(spec.layers),
          .hidden = spec.hidden,
          .weights = std::string(name_of(decoder.settings().format)),
          .device = decoder.device().description()};
}

}  // namespace

LocalRunner::LocalRunner(Generator& generator, Helpers helpers)
    : generator_(generator),
      helpers_(std::move(helpers)),
      info_(info_of(generator.decoder())),
      shards_(shards_of(generator.decoder())) {}

RequestId LocalRunner::start(Request request, const Listener& listener, size_t index) {
  if (helpers_.prefixes == nullptr) return generator_.start(std::move(request), listener, index);
  held_.push_back({generator_.reserve_id(), std::move(request), &listener, index});
  return held_.back().id;
}

bool LocalRunner::cancel(RequestId id) {
  return held_.remove_if([id](const Held& held) { return held.id == id; }) > 0 ||
         generator_.cancel(id);
}

void LocalRunner::step() {
  release_held();
  if (!generator_.is_idle()) {
    step_model();
  } else if (!has_prefix_work()) {
    wakeup_.wait(Wakeup::for_ever);
  } else if (!helpers_.prefixes->can_work()) {
    wakeup_.wait(5ms);
  }
  if (helpers_.prefixes == nullptr || !helpers_.prefixes->can_work()) return;
  generator_.end_steps();
  // As long as a step, so that neither holds the other up by much.
  helpers_.prefixes->work(std::max<Clock::duration>(last_step_, 50ms));
}

void LocalRunner::finish() {
  while (has_prefix_work()) {
    step();
  }
  generator_.finish();
}

RunnerMetrics LocalRunner::metrics() const {
  const Scheduler& scheduler = generator_.decoder().scheduler();
  const PagePool& pool = scheduler.pool();
  return {
      .running = generator_.running(),
      .steps = steps_,
      .preemptions = scheduler.preemptions(),
      .loaded_prompt_tokens = helpers_.prefixes != nullptr ? helpers_.prefixes->loaded_tokens() : 0,
      .used_pages = pool.used(),
      .cached_pages = pool.idle(),
      .free_pages = pool.available() - pool.idle()};
}

bool LocalRunner::has_prefix_work() const {
  return helpers_.prefixes != nullptr && !helpers_.prefixes->is_idle();
}

void LocalRunner::release_held() {
  // A prompt's other choices wait with its first.
  std::set<int64_t> waiting_groups;
  for (auto held = held_.begin(); held != held_.end();) {
    const bool is_first_choice = held->request.sampling.choice == 0;
    if (is_first_choice && !held->load) {
      held->load = helpers_.prefixes->load(held->request, held->wanted);
    }
    const int64_t group = held->request.owner.group;
    if (is_first_choice ? held->load->expired() : !waiting_groups.contains(group)) {
      generator_.start(held->id, std::move(held->request), *held->listener, held->index);
      held = held_.erase(held);
      continue;
    }
    // Or newer requests could keep taking the room.
    if (helpers_.prefixes->waits_for_room()) return;
    waiting_groups.insert(group);
    ++held;
  }
}

void LocalRunner::step_model() {
  ++steps_;
  const Clock::time_point start = Clock::now();
  generator_.step();
  last_step_ = Clock::now() - start;
  if (helpers_.prefixes != nullptr) helpers_.prefixes->note_progress();
  if (!helpers_.log) return;
  for (const std::string& line :
       progress_.report(generator_.decoder().scheduler().sequences(),
                        std::chrono::duration<double>(last_step_).count())) {
    helpers_.log(line);
  }
}

}  // namespace shardlm::serve
