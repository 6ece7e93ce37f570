#include "remote/model_files.h"

#include "base/error.h"
#include "runtime/model_checksum.h"

namespace shardlm::remote {
namespace {

// The chat template is the supervisor's alone, which reads it once.
std::string identify_files(const ModelSettings& settings, const OpenedModel& model) {
  ModelChecksum checksum(model);
  checksum.add_text(model.text);
  if (settings.adapter) checksum.add_adapter(*settings.adapter);
  for (const NamedAdapter& adapter : settings.named_adapters) {
    checksum.add_adapter(adapter.folder);
    checksum.add_text(find_text_files(model.folder, adapter.folder));
  }
  return std::to_string(checksum.value());
}

}  // namespace

void check_same_files(const RankLink& link, const ModelSettings& settings,
                      const OpenedModel& model) {
  const std::string identity = identify_files(settings, model);
  if (link.recall("files").value_or(identity) != identity) {
    throw InputError("the files of {} or its adapters have changed since they were first loaded",
                     model.name);
  }
  link.remember("files", identity);
}

std::function<bool()> watch_files(const ModelSettings& settings, const OpenedModel& model) {
  return [settings, &model, first = identify_files(settings, model)] {
    try {
      return identify_files(settings, model) == first;
    } catch (const InputError&) {
      return false;
    }
  };
}

}  // namespace shardlm::remote
