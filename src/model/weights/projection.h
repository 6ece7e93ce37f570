// A rank's rows of a weight matrix, with its bias and its adapters, as views of device memory.
#pragma once

#include <map>
#include <vector>

#include "base/split.h"
#include "device/storage.h"
#include "device/tensor.h"
#include "model/parameter.h"

namespace shardlm {

// Adds scale * b * (its rows of A) * input to some of a projection's outputs.
struct Adapter {
  Tensor b;
  float scale = 1;
  // Among the rows of A, and among those of the matrices.
  Range inputs;
  Range outputs;
};

// What a projection has only in training. There a matrix is plain, dense rows unless it is
// quantized, and is never gated.
struct TrainingParts {
  // One for each matrix, which may be none.
  std::vector<Tensor> biases;
  // Each adapter's A, one below another. An embedding's has a row for each token.
  Tensor a;
  std::vector<Adapter> adapters;
  // The first half of the outputs gates the second.
  bool gated = false;
  // The matrices' rows in the order of the outputs. Empty: as they stand.
  std::vector<Range> output_order;
};

// What a saved adapter adds to this rank's rows of a matrix: B (A x). It is kept apart from the
// matrix, whose rounding would erase most of a small change.
struct LowRankTerm {
  struct Part {
    // With the adapter's scale in it.
    Matrix b;
    // Among the outputs of `a`, and among the rows of the matrix.
    Range inputs;
    Range outputs;
  };

  // Each module's A, whole, one below another.
  Matrix a;
  std::vector<Part> parts;
};

// Of the adapters that have one.
using LowRankTerms = std::map<AdapterId, LowRankTerm>;

struct Projection {
  // One below another. Parameters that read the same input share a matrix if they share a format.
  std::vector<Matrix> matrices;
  Tensor bias;
  TrainingParts training;
  // Only in inference. They come before the gate, so with any, as with several matrices, the gate's
  // rows and the values' are plain rows.
  LowRankTerms terms;
  // Likewise of an embedding. Each `a` has a row to look up for each of this rank's, and its one
  // `b` is whole.
  LowRankTerms lookup_terms;
  // Where the matrices have each column of the input. The terms have them in order.
  Interleaving column_order;
  // Which outputs each rank computes. Empty for outputs that never leave their rank.
  Split outputs;
};

inline int64_t count_outputs(const Projection& projection) {
  int64_t outputs = 0;
  for (const Matrix& matrix : projection.matrices) {
    outputs += matrix.shape.outputs;
  }
  return outputs;
}

// A matrix of one shape for each of some consecutive experts.
struct GroupedProjection {
  Range experts;
  // How many of them a token chooses.
  int64_t choices = 0;
  // None is gated if any has a term.
  std::vector<Matrix> matrices;
  // If there are any, `matrices` has only the gates, whose formats differ from these.
  std::vector<Matrix> values;
  // Empty, or one for each of `matrices` and of `values`.
  std::vector<Tensor> biases;
  std::vector<Tensor> value_biases;
  // By expert.
  std::map<int64_t, LowRankTerms> terms;
  // In training, each expert's projection stands for the five members above.
  std::vector<Projection> whole;
  Split outputs;
};

}  // namespace shardlm
