// A matrix of a GGUF file that is too large to load, and whose rows are widened as they are read.
#pragma once

#include <memory>

#include "formats/gguf/header.h"
#include "formats/weights/row_table.h"

namespace shardlm::gguf {

// The file must have all its bytes. Quantized values are copied as bf16.
std::unique_ptr<RowTable> map_row_table(const TensorEntry& matrix);

}  // namespace shardlm::gguf
