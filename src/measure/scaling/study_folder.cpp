#include "measure/scaling/study_folder.h"

#include "base/error.h"
#include "formats/files/durable_file.h"
#include "formats/json/json_file.h"
#include "measure/scaling/figures.h"
#include "measure/scaling/page.h"
#include "runtime/output_folder.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::string_view stored_name = "results.json";
constexpr std::string_view csv_name = "results.csv";
// Other jobs hold the lock only while they write.
constexpr auto study_lock_patience = 30s;

}  // namespace

ScalingResults read_study(const fs::path& path) {
  std::error_code missing;
  const fs::path file = fs::is_directory(path, missing) ? path / stored_name : path;
  return load_results(read_text_file(file), file.string());
}

bool holds_a_report(const fs::path& folder) {
  return fs::exists(folder / stored_name) || fs::exists(folder / csv_name) ||
         fs::exists(report_in(folder));
}

ScalingResults update_study(const fs::path& folder, const ScalingResults& more, bool overwrite,
                            const Console& console) {
  const FolderLock lock(folder, study_lock_patience, console);
  ScalingResults results;
  if (!overwrite && fs::exists(folder / stored_name)) {
    results = read_study(folder);
  } else if (!overwrite && holds_a_report(folder)) {
    throw InputError("--output {} has another report. Add --overwrite, or pick another folder",
                     folder.string());
  }
  merge_results(results, more, "--output " + folder.string());
  write_durably(folder / stored_name, store_results(results));
  write_durably(folder / csv_name, results_csv(results));
  write_durably(report_in(folder), results_page(results));
  return results;
}

fs::path report_in(const fs::path& folder) {
  return folder / "report.html";
}

}  // namespace shardlm
