#include "model/parameters/deferred_parameters.h"

#include <mutex>
#include <utility>

namespace shardlm {
namespace {

using Opener = std::function<std::unique_ptr<ParameterSource>()>;

class DeferredParameters final : public ParameterSource {
 public:
  explicit DeferredParameters(Opener open) : open_(std::move(open)) {}

  DType dtype(const Parameter& parameter) const override { return source().dtype(parameter); }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    source().read_rows(parameter, rows, target);
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    source().read_coded_rows(parameter, rows, target);
  }

 private:
  const ParameterSource& source() const {
    const std::scoped_lock lock(opening_);
    if (!source_) source_ = open_();
    return *source_;
  }

  Opener open_;
  mutable std::mutex opening_;
  mutable std::unique_ptr<ParameterSource> source_;
};

}  // namespace

std::unique_ptr<ParameterSource> open_on_first_use(Opener open) {
  return std::make_unique<DeferredParameters>(std::move(open));
}

}  // namespace shardlm
