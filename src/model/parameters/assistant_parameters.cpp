// An assistant's checkpoint is a model's of its own, whose names lack the prefix of a drafter's.
#include <utility>

#include "formats/weights/tensor_names.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {
namespace {

Parameter without_prefix(Parameter parameter) {
  parameter.name.erase(0, prediction_head_prefix.size());
  return parameter;
}

class AssistantParameters final : public ParameterSource {
 public:
  explicit AssistantParameters(std::unique_ptr<ParameterSource> own) : own_(std::move(own)) {}

  DType dtype(const Parameter& parameter) const override {
    return own_->dtype(without_prefix(parameter));
  }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    own_->read_rows(without_prefix(parameter), rows, target);
  }

 private:
  std::unique_ptr<ParameterSource> own_;
};

}  // namespace

std::unique_ptr<ParameterSource> open_assistant(const std::filesystem::path& folder,
                                                const ModelSpec& spec) {
  // It never looks a token up in its own embedding.
  ModelSpec own{.unused_modules = {"model.embed_tokens"}};
  for (ParameterId id = 0; id < std::ssize(spec.parameters); ++id) {
    if (!is_in_prediction_head(spec.parameters[id].name)) continue;
    if (id == spec.assistant.value().head) {
      own.embedding = own.head = static_cast<ParameterId>(own.parameters.size());
    }
    own.parameters.push_back(without_prefix(spec.parameters[id]));
  }
  return std::make_unique<AssistantParameters>(open_checkpoint(folder, own));
}

}  // namespace shardlm
