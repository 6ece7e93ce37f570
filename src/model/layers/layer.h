// What the kinds of layer have in common. Each has a file of its own, with two structs:
//
//   Its spec     what a family says of it, with traits(), describe() and arrange()
//   Its weights  what arrange() gives a rank, with forward(), and state() or hidden()
//
// block.h lists the kinds.
#pragma once

#include <string>
#include <string_view>

#include "model/pass.h"
#include "model/weights/arrangement.h"

namespace shardlm {

struct LayerTraits {
  // Of what only CPUs run, as in "this model has attention sinks".
  std::string_view name;
  bool runs_on_gpus = true;
  // As in Attention::window.
  int64_t window = 0;
  bool is_recurrent = false;
  // How many ids before a token's own it reads. All layers that read any read as many.
  int64_t earlier_ids = 0;
};

// What a mixer keeps of a sequence on one rank: keys and values, or a state of one size.
struct MixerState {
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;
  StateShape recurrent;
  // Of an indexer's keys. The cache chooses their dtype.
  IndexShape index;
};

// A mixer or an MLP reads its input through a norm, and adds its output to the residual. The two
// are usually one value.
struct Branch {
  int64_t layer = 0;
  Value input;
  Value residual;
  const Norm& input_norm;
  const Norm& output_norm;
  // Multiplies an output that has no norm.
  float output_scale = 1;

  // The new residual, whole on every rank. Each rank has its own `columns` of `value`.
  Value add_output(Pass& pass, const Value& value, const Split& columns,
                   const Projection& projection) const;
};

constexpr Range shifted(Range range, int64_t offset) {
  return {range.begin + offset, range.end + offset};
}

// The groups that these heads belong to, such as the KV heads of query heads.
Range groups_of(Range heads, int64_t group_size);

// For describe(), whose text goes into the checksum by which a checkpoint knows its model. So that
// text must never change.
std::string_view checksum_name(Activation activation);
uint32_t leading_bits(float value);

}  // namespace shardlm
