#include "train/checkpoint/replaced_run.h"

#include "formats/files/durable_file.h"
#include "formats/json/json_file.h"
#include "train/checkpoint/checkpoint.h"
#include "train/log/run_log.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

fs::path mark_in(const fs::path& output) {
  return checkpoints_in(output) / "replaced-by.txt";
}

fs::path earlier_metrics_in(const fs::path& output) {
  return checkpoints_in(output) / "replaced-metrics.jsonl";
}

}  // namespace

void set_run_aside(const fs::path& output, std::string_view successor) {
  create_folder_durably(checkpoints_in(output));
  write_durably(mark_in(output), successor);
  // After an attempt that saved nothing, the metrics worth keeping are aside already.
  if (exists(output / metrics_name) && !exists(earlier_metrics_in(output))) {
    rename_durably(output / metrics_name, earlier_metrics_in(output));
  }
}

bool is_set_aside_for(const fs::path& output, std::string_view successor) {
  return exists(mark_in(output)) && read_text_file(mark_in(output)) == successor;
}

void bring_run_back(const fs::path& output) {
  if (exists(earlier_metrics_in(output))) {
    rename_durably(earlier_metrics_in(output), output / metrics_name);
  }
  fs::remove(mark_in(output));
}

void forget_run_set_aside(const fs::path& output) {
  fs::remove(earlier_metrics_in(output));
  fs::remove(mark_in(output));
}

}  // namespace shardlm
