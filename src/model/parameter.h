// A row of a model's table of parameters, and how a layer names the rows that it uses.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "device/kernels.h"
#include "model/interleaving.h"

namespace shardlm {

// An index into ModelSpec::parameters. Tied weights are one parameter named in two places.
using ParameterId = int;

// Where a checkpoint that stacks a layer's experts has one expert's matrix: in the tensor
// [count, rows, columns] of this name, at `index`, from `first_row` on.
struct StackedPlace {
  std::string name;
  int64_t index = 0;
  int64_t count = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  // Where each of those rows is. gpt-oss has a gate's and its values' in turn.
  Interleaving row_order;
  // The tensor is [count, columns, rows], or [count, rows] for vectors.
  bool transposed = false;
  // transformers reads these experts in no other form, so an export stacks them too.
  bool is_only_form = false;
  // The checkpoint has it in the two tensors of an Mxfp4Tensor, which are never transposed.
  bool is_mxfp4 = false;

  // Among the expert's rows in the tensor.
  int64_t place_of(int64_t row) const { return row_order(first_row + row); }
};

// Which adapter a sequence runs with. 0 is the model as it was opened, with its one adapter or
// none. Adapters that share a base count from 1.
using AdapterId = int32_t;

// What a saved adapter runs beside a matrix in inference.
struct AttachedFactors {
  // Of what it adds to the matrix's outputs, or 0.
  int64_t rank = 0;
  // Its A is the one of the matrix before, as an expert's up has its gate's.
  bool shares_a = false;
  // Of what it adds to the rows which are looked up in the matrix, or 0.
  int64_t lookup_rank = 0;
};

// A matrix with a row for each output, or a vector as a single column.
struct Parameter {
  // The checkpoint's name for the tensor, as transformers saves it.
  std::string name;
  int64_t rows = 0;
  int64_t columns = 1;
  bool is_vector = false;
  // The checkpoint holds it as [columns, rows].
  bool transposed = false;
  // A slice of a fused tensor: where its rows start there, and how many that tensor has (0 if it
  // is not a slice).
  int64_t first_row = 0;
  int64_t fused_rows = 0;
  // Used if the checkpoint has no tensor of the parameter's own name.
  std::optional<StackedPlace> stacked;
  // If transformers renames the tensor as it loads: checkpoints have this name, and PEFT `name`.
  std::string published_name;
  // A convolution's taps for each channel, which the checkpoint holds as [rows, 1, columns].
  bool is_filter = false;
  // A vector that multiplies, and so starts at one, though it is not named as a norm's weight is.
  bool is_gain = false;
  // Training never changes it.
  bool is_fixed = false;
  // Its rows are only looked up, beside the embedding's. It takes no adapter.
  bool is_table = false;
  // What the model computes with is the checkpoint's value plus this.
  float offset = 0;
  // What inference holds a matrix in. Unset: what the model's format asks for it.
  std::optional<WeightFormat> format;
  // Of a coded format, whose blocks cannot be taken apart: where it has each column.
  Interleaving column_order;
  // Small, and decides too much to be rounded.
  bool stays_unquantized = false;
  std::map<AdapterId, AttachedFactors> adapters;

  AttachedFactors factors_of(AdapterId adapter) const {
    const auto found = adapters.find(adapter);
    return found == adapters.end() ? AttachedFactors{} : found->second;
  }
};

struct NormSpec {
  NormKind kind = NormKind::none;
  float epsilon = 0;
  std::optional<ParameterId> weight;
  std::optional<ParameterId> bias;
  // As in Norm.
  int64_t plain_width = 0;
};

struct ProjectionSpec {
  ParameterId weight = 0;
  std::optional<ParameterId> bias;
};

}  // namespace shardlm
