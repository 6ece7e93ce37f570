// Linear and Attention problems on the host: their shapes, and random contents to fill them.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include "device/kernels.h"
#include "unit/device/rig.h"
#include "unit/device/table.h"

namespace shardlm::test {

struct LinearShape {
  int64_t tokens = 1;
  MatrixShape matrix;
  NormKind norm = NormKind::none;
  bool norm_bias = false;
  bool bias = false;
  Activation activation = Activation::none;
  bool accumulate = false;
  DType input_dtype = DType::f32;
  DType output_dtype = DType::f32;
  // What the weights are uploaded from.
  DType source_dtype = DType::f32;
  Layout input_layout = Layout::dense;
  Layout output_layout = Layout::dense;
  // About the size of the sums that reach the activation.
  double gain = 2;
};

struct LinearProblem {
  LinearShape shape;
  Values input;
  NormValues norm;
  Values weights;  // as uploaded
  Values bias;
  Values previous;  // the output's contents beforehand, if the kernel adds to them
};

// Picks every option but the sizes and the format.
LinearShape random_linear_shape(int64_t tokens, int64_t outputs, int64_t columns,
                                WeightFormat format, Random& random);
LinearProblem random_problem(const LinearShape& shape, Random& random);
std::ostream& operator<<(std::ostream& stream, const LinearShape& shape);

struct AttentionShape {
  int64_t query_heads = 1;
  int64_t group_size = 1;
  int64_t group_offset = 0;
  int64_t head_dim = 64;
  DType dtype = DType::f32;  // the cache's
  DType output_dtype = DType::f32;
  int64_t pairs = 0;
  int64_t window = 0;
  NormKind query_norm = NormKind::none;
  NormKind key_norm = NormKind::none;
  // The kernel's scale is this over sqrt(head_dim).
  double sharpness = 1;
  Layout layout = Layout::dense;

  int64_t kv_head_of(int64_t query_head) const { return (group_offset + query_head) / group_size; }
  int64_t kv_heads() const { return query_heads == 0 ? 0 : kv_head_of(query_heads - 1) + 1; }
  int64_t key_column(int64_t kv_head) const { return (query_heads + kv_head) * head_dim; }
  int64_t value_column(int64_t kv_head) const { return key_column(kv_heads() + kv_head); }
  int64_t qkv_columns() const { return value_column(kv_heads()); }
  float scale() const;
};

struct Sequence {
  // Outputs are wanted for these. Earlier positions are only put in the cache, which is cheap.
  Range positions;
  Values qkv;  // a row for each position from 0
  Values rotation;
  Values groups;  // likewise Sparsity::groups, if the problem is sparse
};

struct AttentionProblem {
  AttentionShape shape;
  NormValues query_norm;
  NormValues key_norm;
  std::vector<Sequence> sequences;
  Values sinks;
  int64_t group_tokens = 1;
};

// Sparsity::groups for a sequence. The rows that no kernel should read name no group.
Values random_groups(int64_t tokens, int64_t group_tokens, int64_t chosen, Random& random);
// Of the positions up to a token's, with its row of such a table. Default Values hide nothing.
bool is_chosen(const Values& groups, int64_t row, int64_t group_tokens, int64_t own_position,
               int64_t position);

// Picks every option but these three.
AttentionShape random_attention_shape(int64_t query_heads, int64_t head_dim, DType dtype,
                                      Random& random);
Sequence random_sequence(const AttentionShape& shape, Range positions, Random& random);
AttentionProblem random_problem(const AttentionShape& shape, const std::vector<Range>& sequences,
                                Random& random);
std::ostream& operator<<(std::ostream& stream, const AttentionProblem& problem);

}  // namespace shardlm::test
