// Random matrices in GGUF's quantized types, for any device.
#pragma once

#include <cstdint>
#include <vector>

#include "unit/device/rig.h"
#include "unit/device/table.h"

namespace shardlm::test {

std::vector<WeightFormat> coded_formats();

// Blocks of 32 may end in half a pair.
int64_t any_coded_columns(WeightFormat format, int64_t most, Random& random);

struct CodedValues {
  MatrixShape shape;
  // A row of words for each of the matrix's.
  Table<uint32_t> words;
  Values values;
};

// Its values are those that a CPU looks up, which tests/unit/model/ holds to the plain decoders.
CodedValues random_coded(const MatrixShape& shape, Random& random);

// Uploads the rows in uneven pieces and in any order.
void upload(Rig& rig, const CodedValues& coded, const Matrix& target, Random& random);
// To new memory.
Matrix upload(Rig& rig, const CodedValues& coded, Random& random);

}  // namespace shardlm::test
