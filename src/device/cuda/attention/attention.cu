// Launches an Attention. In generation, the grids depend only on the counts of tokens and runs.
#include "device/cuda/attention/plain_attention.h"
#include "device/cuda/attention/query_block.h"
#include "device/cuda/attention/step_attention.h"
#include "device/cuda/attention/warpgroup_attention.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

// Attention for runs of many tokens, on tensor cores, without ever storing the scores.
// The grid is query heads x runs x blocks of tokens.
template <int dim, int tiles>
struct PromptAttentionKernel {
  using Block = QueryBlock<dim, tiles>;
  static constexpr int max_threads = Block::threads;
  static constexpr int min_resident_blocks = 1;
  static constexpr int tokens = Block::tokens;

  using Pages = PageStream<dim, max_threads>;
  static constexpr int64_t shared_bytes = Pages::shared_bytes;

  Heads<Bf16> heads;
  Tensor queries;  // from PrepareHeadsKernel
  bool stores_pairs;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int head = block_index().x;
    const Block block(heads.run(block_index().y), heads.attention.window, block_index().z);
    if (block.is_empty()) return;
    const Pages pages{{}, heads, block.run, heads.kv_head_of(head), block.end_position()};
    pages.request(block.first_page());
    QueryTiles<dim, tiles> state(row_of<Bf16>(queries, block.token()) + (head * heads.width),
                                 queries.stride, block.rows(), heads.width);
    block.attend(state, pages, heads.attention.scale);
    block.write(heads, head, state.sums, state.weight, stores_pairs);
  }
};

namespace {

template <class Element>
Heads<Element> heads_of(const Attention& attention) {
  return {attention, static_cast<int>(attention.cache.shape.padded_head_dim())};
}

bool has_short_runs(const Attention& attention) {
  return attention.batch.longest_run == 1 || attention.qkv.rows <= short_step_tokens;
}

// How many blocks share a token's keys for each of `heads`, so that they fill the GPU. That decides
// the order of the sums, so a short run counts as one token.
int blocks_per_set(const Stream& stream, const Attention& attention, int64_t heads) {
  // Each token's set of two blocks or more needs a counter.
  constexpr int64_t most_wanted = 2 * Workspace::counter_count / short_step_tokens;
  const int64_t wanted = std::min(int64_t{2} * stream.traits().multiprocessors, most_wanted);
  const int64_t tokens = has_short_runs(attention) ? attention.batch.runs.rows : attention.qkv.rows;
  return static_cast<int>(std::clamp<int64_t>(wanted / (tokens * heads), 1, KeySplit::most_blocks));
}

int64_t partials_bytes(const Attention& attention, int blocks) {
  const int64_t floats = partial_floats(attention.cache.shape.padded_head_dim());
  const int64_t rows = blocks == 1 ? 0 : attention.qkv.rows * attention.query_heads * blocks;
  return round_up(rows * floats * size_of(DType::f32), 256);
}

// Fills the cache and returns the queries, which follow `reserved_bytes` of the scratch memory.
template <class Element, int max_width>
Tensor prepare_heads(Workspace& workspace, const Attention& attention, int64_t reserved_bytes) {
  using Kernel = PrepareHeadsKernel<Element, max_width>;
  const KvShape& shape = attention.cache.shape;
  Tensor queries = Tensor::dense(nullptr, shape.dtype, attention.qkv.rows,
                                 attention.query_heads * shape.padded_head_dim());
  queries.data =
      workspace.scratch(reserved_bytes + (queries.rows * queries.row_bytes())) + reserved_bytes;
  launch(workspace.stream(),
         {.x = queries.rows,
          .y = divide_up(attention.query_heads + (2 * shape.heads), Kernel::warps),
          .threads = Kernel::max_threads},
         Kernel{heads_of<Element>(attention), queries});
  return queries;
}

void enqueue_plain(Workspace& workspace, const Attention& attention) {
  using Kernel = PlainAttentionKernel;
  const Heads<float> heads = heads_of<float>(attention);
  const int64_t tokens = attention.qkv.rows;
  const int blocks = blocks_per_set(workspace.stream(), attention, attention.query_heads);
  const int64_t bytes = partials_bytes(attention, blocks);
  const Tensor queries = prepare_heads<float, max_gpu_head_dim>(workspace, attention, bytes);
  const KeySplit split{blocks, reinterpret_cast<float*>(queries.data - bytes),
                       workspace.counters()};
  launch(workspace.stream(),
         {tokens, attention.query_heads, blocks, Kernel::max_threads,
          Kernel::shared_bytes(heads.width)},
         Kernel{heads, queries, split});
}

template <int dim>
void enqueue_step(Workspace& workspace, const Attention& attention) {
  using Kernel = StepAttentionKernel<dim>;
  const int64_t tokens = attention.qkv.rows;
  const int64_t kv_heads = attention.cache.shape.heads;
  const int blocks = blocks_per_set(workspace.stream(), attention, kv_heads);
  std::byte* partials = workspace.scratch(partials_bytes(attention, blocks));
  const KeySplit split{blocks, reinterpret_cast<float*>(partials), workspace.counters()};
  launch(workspace.stream(), {tokens, kv_heads, blocks, Kernel::max_threads, Kernel::shared_bytes},
         Kernel{heads_of<Bf16>(attention), split});
}

template <int dim, class Kernel>
void enqueue_prompt(Workspace& workspace, const Attention& attention) {
  const Tensor queries = prepare_heads<Bf16, dim>(workspace, attention, 0);
  const bool stores_pairs =
      attention.cache.shape.head_dim % 2 == 0 && is_aligned(attention.output, sizeof(uint32_t));
  launch(workspace.stream(),
         {attention.query_heads, attention.batch.runs.rows,
          divide_up(attention.batch.longest_run, Kernel::tokens), Kernel::max_threads,
          Kernel::shared_bytes},
         Kernel{heads_of<Bf16>(attention), queries, stores_pairs});
}

template <int dim>
void enqueue_on_tensor_cores(Workspace& workspace, const Attention& attention) {
  if (has_short_runs(attention) && attention.group_size <= tile_rows) {
    enqueue_step<dim>(workspace, attention);
    return;
  }
  if constexpr (dim <= 128) {
    const GpuTraits gpu = workspace.stream().traits();
    using Long = WarpgroupAttentionKernel<dim>;
    if (gpu.has_warpgroups && attention.batch.longest_run >= Long::tokens && attention.scale > 0) {
      return enqueue_prompt<dim, Long>(workspace, attention);
    }
    // Two tiles a warp halve the reads of shared memory, but leave half as many blocks.
    using Large = PromptAttentionKernel<dim, 2>;
    if (attention.query_heads * divide_up(attention.qkv.rows, Large::tokens) >=
        2 * gpu.multiprocessors) {
      return enqueue_prompt<dim, Large>(workspace, attention);
    }
  }
  enqueue_prompt<dim, PromptAttentionKernel<dim, 1>>(workspace, attention);
}

}  // namespace

void enqueue(Workspace& workspace, const Attention& kernel) {
  if (kernel.output.empty()) return;
  const KvShape& shape = kernel.cache.shape;
  if (shape.dtype == DType::f32) {
    enqueue_plain(workspace, kernel);
  } else if (shape.head_dim <= 64) {
    enqueue_on_tensor_cores<64>(workspace, kernel);
  } else if (shape.head_dim <= 128) {
    enqueue_on_tensor_cores<128>(workspace, kernel);
  } else {
    enqueue_on_tensor_cores<max_gpu_head_dim>(workspace, kernel);
  }
}

}  // namespace shardlm::gpu
