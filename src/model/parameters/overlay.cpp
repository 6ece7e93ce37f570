#include "model/parameters/overlay.h"

#include <algorithm>
#include <utility>

#include "model/parameters/float_rows.h"

namespace shardlm {
namespace {

class Overlay final : public ParameterSource {
 public:
  Overlay(std::unique_ptr<ParameterSource> base, RowReaders own)
      : base_(std::move(base)), own_(std::move(own)) {}

  DType dtype(const Parameter& parameter) const override {
    return own_.contains(parameter.name) ? DType::f32 : base_->dtype(parameter);
  }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    const auto found = own_.find(parameter.name);
    if (found == own_.end()) return base_->read_rows(parameter, rows, target);
    const std::vector<float> values = found->second(shifted(rows, parameter.first_row));
    invariant(target.size() == values.size() * sizeof(float), "the target fits the rows");
    std::ranges::copy(std::as_bytes(std::span(values)), target.begin());
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    invariant(!own_.contains(parameter.name), "a weight with other values has no coded format");
    base_->read_coded_rows(parameter, rows, target);
  }

 private:
  std::unique_ptr<ParameterSource> base_;
  RowReaders own_;
};

}  // namespace

std::unique_ptr<ParameterSource> overlay(std::unique_ptr<ParameterSource> base, RowReaders own) {
  return std::make_unique<Overlay>(std::move(base), std::move(own));
}

RowReader reader_of(const ParameterSource& source, Parameter parameter) {
  parameter.rows = std::max(parameter.rows, parameter.fused_rows);
  parameter.first_row = 0;
  return [&source, whole = std::move(parameter)](Range rows) {
    std::vector<float> values(rows.size() * whole.columns);
    read_float_rows(source, whole, rows, values);
    return values;
  };
}

}  // namespace shardlm
