#include "model/adapters/adapter_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "formats/json/json_object.h"
#include "model/adapters/lora.h"
#include "model/parameters/checkpoint.h"

namespace shardlm {
namespace {

constexpr std::string_view misfit_advice =
    "give the model that the adapter was trained on as --model";

std::vector<float> read_elements(const StoredTensor& tensor, Range elements) {
  const DType dtype = tensor.dtype.value_or(DType::f32);
  std::vector<std::byte> stored(elements.size() * size_of(dtype));
  tensor.read(elements.begin * size_of(dtype), stored);
  std::vector<float> values(elements.size());
  widen(dtype, stored.data(), values);
  return values;
}

int64_t count_elements(const StoredTensor& tensor) {
  return tensor.bytes.size() / size_of(tensor.dtype.value_or(DType::f32));
}

TensorTable open_adapter_weights(const std::filesystem::path& folder) {
  std::error_code ignored;
  const std::filesystem::path path = folder / adapter_weights_name;
  if (!exists(path, ignored) && exists(folder / "adapter_model.bin", ignored)) {
    throw InputError(
        "{}: adapter_model.bin is not in the safetensors format; load the adapter with PEFT and "
        "call save_pretrained",
        folder.string());
  }
  return open_safetensors(path);
}

std::string why_unused(std::string_view name) {
  if (name.ends_with(".bias")) return "trained biases are not supported outside modules_to_save";
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (has(".lora_magnitude_vector")) return "use_dora is not set";
  if (has(".lora_A.") || has(".lora_B.") || has(".lora_embedding_")) {
    return fmt::format("the model has no such projection among the config's targets; {}",
                       misfit_advice);
  }
  return fmt::format("the model has no such weight among modules_to_save; {}", misfit_advice);
}

}  // namespace

// Each expert's factor is scattered over the whole of its tensor, and the experts are read one
// after another. So a layer's four tensors stay in memory.
class RecentTensors {
 public:
  std::shared_ptr<const std::vector<float>> values_of(const StoredTensor& tensor) {
    const std::scoped_lock lock(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.values && entry.offset_bytes == tensor.bytes.begin) return entry.values;
    }
    std::shift_right(entries_.begin(), entries_.end(), 1);
    entries_.front() = {tensor.bytes.begin,
                        std::make_shared<const std::vector<float>>(
                            read_elements(tensor, {0, count_elements(tensor)}))};
    return entries_.front().values;
  }

 private:
  struct Entry {
    int64_t offset_bytes = 0;
    std::shared_ptr<const std::vector<float>> values;
  };

  std::mutex mutex_;
  std::array<Entry, 4> entries_;
};

StoredMatrix::StoredMatrix(std::string name, StoredTensor tensor,
                           std::shared_ptr<RecentTensors> recent)
    : name_(std::move(name)),
      tensor_(std::move(tensor)),
      recent_(std::move(recent)),
      columns_(tensor_.shape.size() > 1 ? tensor_.shape.back() : 1),
      row_step_(columns_) {
  rows_ = count_elements(tensor_) / columns_;
}

StoredMatrix StoredMatrix::transposed() const {
  StoredMatrix view = *this;
  std::swap(view.rows_, view.columns_);
  std::swap(view.row_step_, view.column_step_);
  return view;
}

StoredMatrix StoredMatrix::slice_rows(Range rows) const {
  StoredMatrix view = *this;
  if (row_order_.keeps_order()) {
    view.first_ += rows.begin * row_step_;
  } else {
    view.first_row_ += rows.begin;
  }
  view.rows_ = rows.size();
  return view;
}

StoredMatrix StoredMatrix::every_column(int64_t first, int64_t step) const {
  StoredMatrix view = *this;
  view.first_ += first * column_step_;
  view.columns_ /= step;
  view.column_step_ *= step;
  return view;
}

StoredMatrix StoredMatrix::in_order(Interleaving order) const {
  StoredMatrix view = *this;
  view.row_order_ = order;
  return view;
}

std::vector<float> StoredMatrix::read_rows(Range rows) const {
  invariant(0 <= rows.begin && rows.end <= rows_, "the rows are the matrix's");
  std::vector<float> values;
  if (column_step_ == 1 && row_step_ == columns_ && row_order_.keeps_order()) {
    values =
        read_elements(tensor_, {first_ + (rows.begin * columns_), first_ + (rows.end * columns_)});
  } else {
    const auto all = recent_->values_of(tensor_);
    values.reserve(rows.size() * columns_);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t start = first_ + (row_order_(first_row_ + row) * row_step_);
      for (int64_t column = 0; column < columns_; ++column) {
        values.push_back((*all)[start + (column * column_step_)]);
      }
    }
  }
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw InputError(
        "{}: {} has values that are not finite (NaN or infinity); use an earlier checkpoint of the "
        "adapter, or train it again at a lower learning rate",
        tensor_.file->path().string(), name_);
  }
  return values;
}

AdapterTensors::AdapterTensors(const std::filesystem::path& folder)
    : folder_(folder),
      table_(open_adapter_weights(folder)),
      names_(TextModelNames::found_in(table_, adapter_tensor_prefix)),
      recent_(std::make_shared<RecentTensors>()) {
  // Targets such as q_proj take in a vision tower's projections too.
  for (const auto& [name, tensor] : table_) {
    if (name.starts_with(adapter_tensor_prefix) &&
        !skipped_part_of(std::string_view(name).substr(adapter_tensor_prefix.size())).empty()) {
      kept_.emplace(name, tensor);
    }
  }
}

const StoredTensor* AdapterTensors::find(std::string_view name) const {
  const auto found = table_.find(stored_name(name));
  return found == table_.end() ? nullptr : &found->second;
}

StoredMatrix AdapterTensors::take(std::string_view name, const std::vector<int64_t>& shape) {
  std::string shown = names_.stored(name);
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) {
    throw InputError("{}: the adapter lacks {}; {}", folder_.string(), shown, misfit_advice);
  }
  if (!tensor->dtype) {
    throw InputError("{}: {} has type {}, but only F32, F16 and BF16 are supported",
                     tensor->file->path().string(), shown, tensor->dtype_name);
  }
  if (tensor->shape != shape) {
    throw InputError("{}: {} has shape {}, but the model and {} call for {}; {}",
                     tensor->file->path().string(), shown, describe_shape(tensor->shape),
                     adapter_config_name, describe_shape(shape), misfit_advice);
  }
  drop(name);
  return {std::move(shown), *tensor, recent_};
}

void AdapterTensors::keep(std::string_view name) {
  if (const StoredTensor* tensor = find(name)) kept_.emplace(stored_name(name), *tensor);
}

void AdapterTensors::check_none_left_over() const {
  for (const auto& [name, tensor] : table_) {
    if (used_.contains(name) || kept_.contains(name)) continue;
    throw InputError("{}: holds {}, but {}", tensor.file->path().string(), printable(name),
                     why_unused(name));
  }
}

std::string AdapterTensors::stored_name(std::string_view name) const {
  return std::string(adapter_tensor_prefix) + names_.stored(name);
}

}  // namespace shardlm
