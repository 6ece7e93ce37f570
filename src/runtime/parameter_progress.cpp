#include "runtime/parameter_progress.h"

#include <mutex>
#include <utility>

#include "runtime/model.h"

namespace shardlm {
namespace {

class CountedParameters final : public ParameterSource {
 public:
  CountedParameters(std::unique_ptr<ParameterSource> source, OnProgress on_progress,
                    std::string_view task, int64_t elements)
      : source_(std::move(source)),
        on_progress_(std::move(on_progress)),
        progress_(on_progress_, task, elements) {}

  DType dtype(const Parameter& parameter) const override { return source_->dtype(parameter); }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    source_->read_rows(parameter, rows, target);
    count(parameter, rows);
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    source_->read_coded_rows(parameter, rows, target);
    count(parameter, rows);
  }

 private:
  void count(const Parameter& parameter, Range rows) const {
    const std::scoped_lock lock(counting_);
    progress_.add(rows.size() * parameter.columns);
  }

  std::unique_ptr<ParameterSource> source_;
  OnProgress on_progress_;
  mutable std::mutex counting_;
  mutable TaskProgress progress_;
};

}  // namespace

std::unique_ptr<ParameterSource> with_progress(std::unique_ptr<ParameterSource> source,
                                               const ModelSpec& spec, std::string_view task,
                                               const Console& console) {
  return std::make_unique<CountedParameters>(std::move(source), console.show_progress(), task,
                                             count_parameters(spec));
}

}  // namespace shardlm
