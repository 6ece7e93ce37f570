#include "cli/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "launch/output.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

bool is_file_at(const Descriptor& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.number(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder, std::chrono::seconds patience) : folder_(folder) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!try_to_lock()) {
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

bool FolderLock::try_to_lock() {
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
  print_log(fmt::format("note: {} cannot be locked ({}), so see that no other run writes there\n",
                        folder_.string(), std::strerror(errno)));
  return true;
}

}  // namespace shardlm
