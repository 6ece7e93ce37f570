#include "runtime/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>

#include "base/error.h"
#include "comm/exchange.h"
#include "formats/data/data_paths.h"
#include "model/export/export.h"
#include "train/checkpoint/checkpoint.h"
#include "train/log/run_log.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// NFS locks only what is open for writing, which rules out the folder itself.
constexpr std::string_view lock_name = ".shardlm-lock";
// A run that was just killed may take a moment to let go.
constexpr auto lock_patience = 1s;
// A network file system may be slow to show what another host wrote.
constexpr auto sharing_patience = 3s;

bool is_file_at(const Descriptor& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.number(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

bool shows_mark(const fs::path& output, const std::string& mark) {
  const auto deadline = std::chrono::steady_clock::now() + sharing_patience;
  while (true) {
    // Opening the folder makes NFS forget that the file was not there.
    std::error_code missing;
    const fs::directory_iterator listing(output, missing);
    std::string seen;
    std::ifstream(output / lock_name) >> seen;
    if (seen == mark) return true;
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(100ms);
  }
}

bool is_same(const fs::path& left, const fs::path& right) {
  std::error_code missing;
  return fs::equivalent(left, right, missing);
}

// Whether a run in `folder` may write or delete the file, under this name or through a link.
bool is_at_risk(const fs::path& file, const fs::path& folder) {
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, missing)) {
    const std::string name = entry.path().filename();
    if ((name == metrics_name || is_export_file(name)) && is_same(file, entry.path())) return true;
  }
  const fs::path real = fs::canonical(file, missing);
  return is_same(real.parent_path().parent_path(), folder / "checkpoints") ||
         (is_same(real.parent_path(), folder / "tensorboard") && real.extension() == ".shardlm");
}

// A run that has no checkpoint yet has written only its metrics, so all else is someone's own.
void check_holds_no_result(const fs::path& folder) {
  const auto is_weights = [](const fs::directory_entry& entry) {
    return entry.path().extension() == ".safetensors";
  };
  if (std::ranges::any_of(fs::directory_iterator(folder), is_weights)) {
    throw InputError(
        "--resume: {} has a model but no checkpoint. Give it as --model to train it further, or "
        "use --overwrite to replace it",
        folder.string());
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (is_export_file(name) || (name == metrics_name && !holds_only_metrics(entry.path()))) {
      throw InputError(
          "--resume: {} has no checkpoint, and a new run would replace its {}. Move that file, "
          "pick another folder, or use --overwrite",
          folder.string(), name);
    }
  }
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder, std::chrono::seconds patience,
                       const Console& console)
    : folder_(folder) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!try_to_lock(console)) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw InputError("--output {}: another run is writing there. Stop it, or pick another folder",
                       folder.string());
    }
    std::this_thread::sleep_for(20ms);
  }
}

FolderLock::~FolderLock() {
  std::error_code ignored;
  fs::remove(folder_ / lock_name, ignored);
  if (has_created_folder_) fs::remove(folder_, ignored);
}

bool FolderLock::is_folder_empty() const {
  return std::ranges::all_of(fs::directory_iterator(folder_), [](const fs::directory_entry& entry) {
    return entry.path().filename() == lock_name;
  });
}

bool FolderLock::try_to_lock(const Console& console) {
  std::error_code error;
  if (fs::create_directories(folder_, error)) has_created_folder_ = true;
  if (error) {
    throw InputError("--output {}: cannot be made a folder: {}", folder_.string(), error.message());
  }
  const fs::path path = folder_ / lock_name;
  const int number = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (number < 0) {
    throw InputError("--output {}: cannot be written: {}", folder_.string(), std::strerror(errno));
  }
  file_ = Descriptor(number);
  // The last holder may have removed the file since we opened it.
  if (flock(number, LOCK_EX | LOCK_NB) == 0) return is_file_at(file_, path);
  if (errno == EWOULDBLOCK) return false;
  console.note("{} cannot be locked ({}), so see that no other run writes there", folder_.string(),
               std::strerror(errno));
  return true;
}

std::unique_ptr<FolderLock> claim_output(const TrainingJob& job, const Console& console,
                                         const std::optional<fs::path>& deepspeed_file) {
  const fs::path& folder = *job.output;
  check_export_folder(job.model_folder, folder);
  if (const auto& lora = job.settings.lora; lora && lora->start)
    check_export_folder(*lora->start, folder);
  const auto protect = [&](std::string_view flag, const std::optional<fs::path>& file) {
    if (!file || !is_at_risk(*file, folder)) return;
    throw InputError("{} {} is a file that a run in --output replaces. Move it elsewhere first",
                     flag, file->string());
  };
  const auto protect_data = [&](std::string_view flag, const auto& paths, DataUse use) {
    for (const fs::path& path : paths) {
      if (!is_same(path, folder) || !is_directory(path)) continue;
      throw InputError("{} {} is also --output, whose files would be read as data. Pick another",
                       flag, path.string());
    }
    for (const DataPaths::File& file : find_data_files(paths, use).files)
      protect(flag, file.path);
  };
  protect_data("--data", job.settings.data, DataUse::training);
  protect_data("--eval-data", job.settings.eval_data, DataUse::evaluation);
  protect("--chat-template", job.settings.rows.chat_template);
  protect("--deepspeed", deepspeed_file);

  auto lock = std::make_unique<FolderLock>(folder, lock_patience, console);
  if (!job.resume && !job.overwrite && !lock->is_folder_empty()) {
    throw InputError(
        "--output {} is not empty. Add --resume to continue the run there or --overwrite to "
        "replace it, or pick another folder",
        folder.string());
  }
  if (job.resume && current_checkpoint_name(folder).empty()) check_holds_no_result(folder);
  return lock;
}

void check_shared_output(Communicator& communicator, const fs::path& output) {
  if (is_on_one_host(communicator)) return;
  wait_for_hosts(communicator);
  std::string mark;
  agree(communicator, [&] {
    if (communicator.rank() != 0) return;
    std::random_device entropy;
    mark = std::to_string(std::uniform_int_distribution<uint64_t>()(entropy));
    std::ofstream file(output / lock_name);
    file << mark;
    file.close();
    if (!file) {
      throw InputError("--output {}: cannot be written: {}", output.string(), std::strerror(errno));
    }
  });
  broadcast_sequence(communicator, mark, 0);
  agree(communicator, [&] {
    if (shows_mark(output, mark)) return;
    throw InputError(
        "--output {} is not the folder that rank 0 writes to. Checkpoints need a file system that "
        "all hosts share, such as NFS, at the same path on each",
        fs::absolute(output).string());
  });
}

}  // namespace shardlm
