#include "model/export/tensor_writer.h"

#include <algorithm>
#include <map>
#include <string>

#include "base/error.h"
#include "model/parameters/checkpoint.h"
#include "model/parameters/float_rows.h"
#include "model/parameters/ngram_tables.h"

namespace shardlm {
namespace {

constexpr int64_t piece_elements = mebibyte / 2;

// Calls use(rows, values) for one piece of the parameter after another.
template <class Use>
void for_each_piece(const Parameter& parameter, const ParameterSource& source, const Use& use) {
  const int64_t piece_rows = divide_up(piece_elements, parameter.columns);
  std::vector<float> values;
  for (int64_t first = 0; first < parameter.rows; first += piece_rows) {
    const Range rows{first, std::min(parameter.rows, first + piece_rows)};
    values.resize(rows.size() * parameter.columns);
    read_float_rows(source, parameter, rows, values);
    use(rows, std::span<const float>(values));
  }
}

void write_values(std::span<const float> values, DType dtype, SafetensorsWriter& writer) {
  if (dtype == DType::f32) {
    writer.write(std::as_bytes(values));
    return;
  }
  std::vector<uint16_t> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), [](float each) { return bf16_from_float(each); });
  writer.write(std::as_bytes(std::span(rounded)));
}

void write_transposed(const SavedTensor& tensor, const ParameterSource& source,
                      SafetensorsWriter& writer) {
  const int64_t columns = tensor.header.shape.at(0);
  const int64_t all_rows = tensor.header.shape.at(1);
  std::vector<float> whole(columns * all_rows);
  for (const Parameter& part : tensor.parts) {
    for_each_piece(part, source, [&](Range rows, std::span<const float> values) {
      for (int64_t column = 0; column < columns; ++column) {
        float* target = &whole[(column * all_rows) + part.first_row + rows.begin];
        for (int64_t row = 0; row < rows.size(); ++row) {
          target[row] = values[(row * columns) + column];
        }
      }
    });
  }
  for (int64_t first = 0; first < std::ssize(whole); first += piece_elements) {
    const int64_t count = std::min(piece_elements, std::ssize(whole) - first);
    write_values(std::span(whole).subspan(first, count), tensor.header.dtype, writer);
  }
}

void write_interleaved(const SavedTensor& tensor, const ParameterSource& source,
                       SafetensorsWriter& writer) {
  const size_t count = tensor.parts.size();
  std::vector<float> values(tensor.parts.front().rows * tensor.parts.front().columns);
  std::vector<float> whole(values.size() * count);
  for (size_t part = 0; part < count; ++part) {
    read_float_rows(source, tensor.parts[part], {0, tensor.parts[part].rows}, values);
    const int64_t columns = tensor.parts[part].columns;
    for (int64_t index = 0; index < std::ssize(values); ++index) {
      const int64_t place = (tensor.row_order(index / columns) * columns) + (index % columns);
      whole[(place * count) + part] = values[index];
    }
  }
  write_values(whole, tensor.header.dtype, writer);
}

void write_stack(const SavedTensor& tensor, const ParameterSource& source,
                 SafetensorsWriter& writer) {
  std::vector<float> expert;
  for (const Parameter& part : tensor.parts) {
    const StackedPlace& stack = part.stacked.value();
    const int64_t row_step = stack.transposed ? 1 : part.columns;
    const int64_t column_step = stack.transposed ? stack.rows : 1;
    expert.resize(stack.rows * part.columns);
    for_each_piece(part, source, [&](Range rows, std::span<const float> values) {
      for (int64_t row = 0; row < rows.size(); ++row) {
        float* target = &expert[stack.place_of(rows.begin + row) * row_step];
        for (int64_t column = 0; column < part.columns; ++column) {
          target[column * column_step] = values[(row * part.columns) + column];
        }
      }
    });
    if (stack.first_row + part.rows == stack.rows)
      write_values(expert, tensor.header.dtype, writer);
  }
}

void write_copy(const StoredTensor& original, SafetensorsWriter& writer) {
  std::vector<std::byte> piece;
  for (int64_t offset = 0; offset < original.bytes.size(); offset += mebibyte) {
    piece.resize(std::min(mebibyte, original.bytes.size() - offset));
    original.read(offset, piece);
    writer.write(piece);
  }
}

void write_table_rows(const RowTable& table, Range rows, int64_t columns,
                      SafetensorsWriter& writer) {
  const int64_t piece_rows = divide_up(piece_elements, columns);
  std::vector<std::byte> bytes;
  for (int64_t first = rows.begin; first < rows.end; first += piece_rows) {
    const Range piece{first, std::min(rows.end, first + piece_rows)};
    bytes.resize(piece.size() * columns * size_of(table.dtype()));
    table.read_rows(piece, bytes);
    writer.write(bytes);
  }
}

}  // namespace

std::vector<SavedTensor> lay_out_tensors(std::span<const Parameter> parameters, DType dtype,
                                         std::string_view prefix) {
  invariant(dtype == DType::f32 || dtype == DType::bf16, "tensors are saved in f32 or bf16");
  std::vector<SavedTensor> tensors;
  std::map<std::string_view, size_t> index_of;
  for (const Parameter& parameter : parameters) {
    const auto& stack = parameter.stacked;
    const bool is_stack = stack && stack->is_only_form;
    const std::string& name = is_stack ? stack->name : parameter.name;
    const auto [entry, is_new] = index_of.try_emplace(name, tensors.size());
    if (is_new) {
      tensors.push_back(
          {.header = {std::string(prefix) + name, dtype,
                      is_stack ? stacked_shape(parameter, *stack) : stored_shape(parameter)},
           .is_stack = is_stack});
    }
    tensors[entry->second].parts.push_back(parameter);
  }
  for (SavedTensor& tensor : tensors) {
    std::ranges::stable_sort(tensor.parts, {}, &Parameter::first_row);
  }
  return tensors;
}

std::vector<SavedTensor> lay_out_ngram_table(const NgramTable& table) {
  invariant(table.values != nullptr, "a table is opened before it is exported");
  std::vector<SavedTensor> tensors;
  for (const HashBuffer& buffer : hash_buffers_of(table)) {
    const auto write = [values = buffer.values](SafetensorsWriter& writer) {
      writer.write(std::as_bytes(std::span(values)));
    };
    tensors.push_back(
        {.header = {buffer.name, DType::i64, {std::ssize(buffer.values)}}, .write = write});
  }
  for (int64_t shard = 0; shard < table.shards(); ++shard) {
    const Range rows = table.rows_of_shard(shard);
    const auto write = [values = table.values, rows,
                        columns = table.columns](SafetensorsWriter& writer) {
      write_table_rows(*values, rows, columns, writer);
    };
    tensors.push_back(
        {.header = {table.shard_name(shard), table.values->dtype(), {rows.size(), table.columns}},
         .write = write});
  }
  return tensors;
}

void write_tensor(const SavedTensor& tensor, const ParameterSource& source,
                  SafetensorsWriter& writer) {
  if (tensor.write) return tensor.write(writer);
  if (tensor.original) return write_copy(*tensor.original, writer);
  if (tensor.is_stack) return write_stack(tensor, source, writer);
  if (tensor.interleaves_columns) return write_interleaved(tensor, source, writer);
  if (tensor.parts.front().transposed && !tensor.parts.front().is_vector) {
    write_transposed(tensor, source, writer);
    return;
  }
  for (const Parameter& part : tensor.parts) {
    for_each_piece(part, source, [&](Range /*rows*/, std::span<const float> values) {
      write_values(values, tensor.header.dtype, writer);
    });
  }
}

}  // namespace shardlm
