// Streams bf16 rows through shared memory for attention on tensor cores, a page of 64 at a time.
// Each row comes with a partner: a key with its value, or a query with its output's gradient.
#pragma once

#include "device/cuda/attention/heads.h"
#include "device/cuda/common.h"

namespace shardlm::gpu {

// Two buffers, so that one page arrives while the block works on the other. The widest heads have
// room for one, and count on a second block to fill the wait.
template <int dim>
struct StreamBuffers {
  // The padding puts eight consecutive rows in different banks.
  static constexpr int stride = dim + 8;
  static constexpr int buffer_elements = 2 * page_keys * stride;
  static constexpr int buffers = dim > 128 ? 1 : 2;
  static constexpr int64_t shared_bytes = buffers * buffer_elements * sizeof(Bf16);

  static GPU_FUNCTION Bf16* buffer(int turn) {
    return static_cast<Bf16*>(shared_memory()) + (turn % buffers * buffer_elements);
  }

  template <class Element>
  static GPU_FUNCTION Element* partner_of(Element* row) {
    return row + (page_keys * stride);
  }

  // Starts to copy a page. Rows from `rows` on and columns from `width` on become zeros.
  template <int threads, class Stride>
  static GPU_FUNCTION void request_rows(Bf16* target, const Bf16* source, Stride source_stride,
                                        int rows, int width) {
    constexpr int row_chunks = dim / 8;
    constexpr int rows_at_once = threads / row_chunks;
    const int column = thread_index() % row_chunks * 8;
    const int first_row = thread_index() / row_chunks;
    const int filled_rows = column < width ? rows : 0;
    GPU_UNROLL
    for (int offset = 0; offset < page_keys; offset += rows_at_once) {
      const int row = first_row + offset;
      start_copy(target + (row * stride) + column, source + (row * source_stride) + column,
                 row < filled_rows);
    }
  }
};

// Waits for each of the turns in order. The first must have been requested.
template <class Rows>
GPU_FUNCTION const Bf16* receive(const Rows& rows, int turn, Span turns) {
  if (Rows::buffers == 1 && turn > turns.begin) {
    sync_block();
    rows.request(turn);
  }
  finish_copies();
  sync_block();
  if (Rows::buffers == 2 && turn + 1 < turns.end) rows.request(turn + 1);
  return Rows::buffer(turn);
}

// A run's keys and values in the cache, with a turn for each page.
template <int dim, int threads>
struct PageStream : StreamBuffers<dim> {
  using Buffers = StreamBuffers<dim>;

  const Heads<Bf16>& heads;
  Run run;
  int kv_head;
  // Slots from this position on may hold anything, so they are read as zeros.
  int end_position;

  GPU_FUNCTION void request(int page) const {
    const int rows = end_position - (page * page_keys);
    const Bf16* keys = heads.keys_of(run, page, kv_head);
    Bf16* target = Buffers::buffer(page);
    Buffers::template request_rows<threads>(target, keys, heads.width, rows, heads.width);
    Buffers::template request_rows<threads>(
        Buffers::partner_of(target), keys + heads.page_elements(), heads.width, rows, heads.width);
  }
};

}  // namespace shardlm::gpu
