#include "train/checkpoint/disk_room.h"

#include <sys/resource.h>

#include <algorithm>
#include <limits>
#include <string>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "formats/files/durable_file.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

int64_t free_bytes(const fs::path& folder) {
  const fs::space_info space = fs::space(folder);
  // A file system with no limit, such as a bucket's, reports no size.
  constexpr uintmax_t unlimited = std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(space.capacity == 0 ? unlimited
                                                  : std::min(space.available, unlimited));
}

std::string as_mebibytes(int64_t bytes) {
  return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / mebibyte);
}

}  // namespace

int64_t DiskDemand::peak_bytes() const {
  int64_t held = checkpoint_bytes - old_checkpoint_bytes;
  int64_t peak = std::max(checkpoint_bytes, held + export_bytes);
  if (saves_meanwhile || keeps_best) {
    if (exports_meanwhile || keeps_best) held += export_bytes - old_export_bytes;
    peak = std::max(peak, held + std::max(checkpoint_bytes, export_bytes));
  }
  return peak + log_bytes;
}

bool has_disk_room(const fs::path& output, const DiskDemand& demand) {
  return demand.peak_bytes() <= free_bytes(output);
}

void check_disk_room(const fs::path& output, const DiskDemand& demand) {
  if (has_disk_room(output, demand)) return;
  DiskDemand least = demand;
  least.saves_meanwhile = false;
  throw InputError(
      "--output {}: the run needs {} of disk room, and there is {}. A checkpoint takes {} and the "
      "export {}, and each stays until the next is whole. Free some space, or pick another "
      "folder{}",
      output.string(), as_mebibytes(demand.peak_bytes()), as_mebibytes(free_bytes(output)),
      as_mebibytes(demand.checkpoint_bytes), as_mebibytes(demand.export_bytes),
      has_disk_room(output, least) ? "; --save-every 0 would fit, as it saves only at the end"
                                   : "");
}

void check_file_size_limit(const fs::path& file, int64_t bytes) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(bytes, limit.rlim_cur)) {
    throw WriteError(file, std::make_error_code(std::errc::file_too_large));
  }
}

}  // namespace shardlm
