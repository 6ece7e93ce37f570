#include "train/sharding/flat_values.h"

#include <fmt/format.h>
#include <algorithm>

namespace shardlm {
namespace {

Range overlap(Range left, Range right) {
  const int64_t begin = std::max(left.begin, right.begin);
  return {begin, std::max(begin, std::min(left.end, right.end))};
}

Range relative_to(int64_t origin, Range range) {
  return {range.begin - origin, range.end - origin};
}

// These names are part of the checkpoint's format.
std::string state_name(std::string_view kind, const Parameter& parameter) {
  if (parameter.fused_rows == 0) return fmt::format("{}/{}", kind, parameter.name);
  return fmt::format("{}/{}@{}", kind, parameter.name, parameter.first_row);
}

class ElementLoader {
 public:
  ElementLoader(Queue& queue, const ParameterSource& source) : queue_(queue), source_(source) {}

  void load(const Parameter& parameter, Range elements, const Tensor& target) {
    const Range rows{elements.begin / parameter.columns,
                     divide_up(elements.end, parameter.columns)};
    const DType stored = source_.dtype(parameter);
    stored_.resize(rows.size() * parameter.columns * size_of(stored));
    source_.read_rows(parameter, rows, stored_);
    std::byte* values = &stored_[elements.begin % parameter.columns * size_of(stored)];
    if (stored != target.dtype) values = convert(stored, values, elements.size(), target.dtype);
    queue_.upload(Tensor::dense(values, target.dtype, 1, elements.size()), target);
  }

 private:
  std::byte* convert(DType from, const std::byte* values, int64_t count, DType to) {
    wide_.resize(count);
    widen(from, values, wide_);
    if (to == DType::f32) return reinterpret_cast<std::byte*>(wide_.data());
    narrow_.resize(count);
    std::ranges::transform(wide_, narrow_.begin(), bf16_from_float);
    return reinterpret_cast<std::byte*>(narrow_.data());
  }

  Queue& queue_;
  const ParameterSource& source_;
  std::vector<std::byte> stored_;
  std::vector<float> wide_;
  std::vector<uint16_t> narrow_;
};

class SavedValues final : public ParameterSource {
 public:
  SavedValues(const SavedCheckpoint& checkpoint, std::string_view kind)
      : checkpoint_(checkpoint), kind_(kind) {}

  DType dtype(const Parameter& /*parameter*/) const override { return DType::f32; }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    checkpoint_.read(state_name(kind_, parameter), parameter.rows * parameter.columns,
                     rows.begin * parameter.columns,
                     {reinterpret_cast<float*>(target.data()), target.size() / sizeof(float)});
  }

 private:
  const SavedCheckpoint& checkpoint_;
  std::string kind_;
};

}  // namespace

void load_kept(Queue& queue, const FlatBuffer& buffer, const ParameterSource& source,
               const Tensor& target) {
  constexpr int64_t piece_elements = mebibyte / 2;
  ElementLoader loader(queue, source);
  for (const FlatEntry& entry : buffer.shape.entries) {
    const Range wanted = overlap(entry.elements(), buffer.kept);
    for (int64_t first = wanted.begin; first < wanted.end; first += piece_elements) {
      const Range piece{first, std::min(wanted.end, first + piece_elements)};
      loader.load(entry.parameter, relative_to(entry.offset, piece),
                  target.slice_columns(relative_to(buffer.kept.begin, piece)));
    }
  }
}

void append_own_slices(const FlatBuffer& buffer, std::string_view kind, const Tensor& kept_values,
                       std::vector<StateSlice>& slices) {
  for (const FlatEntry& entry : buffer.shape.entries) {
    const Range own = overlap(entry.elements(), buffer.own);
    if (own.empty()) continue;
    slices.push_back({state_name(kind, entry.parameter), entry.elements().size(),
                      relative_to(entry.offset, own),
                      kept_values.slice_columns(relative_to(buffer.kept.begin, own))});
  }
}

std::unique_ptr<ParameterSource> saved_values(const SavedCheckpoint& checkpoint,
                                              std::string_view kind) {
  return std::make_unique<SavedValues>(checkpoint, kind);
}

}  // namespace shardlm
