#include "base/memory.h"

#include <sys/resource.h>

#include <fmt/format.h>
#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "base/integers.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kibibyte = 1024;
constexpr int64_t unlimited = std::numeric_limits<int64_t>::max();

// Nothing if the file is missing or says "max".
std::optional<int64_t> read_number(const fs::path& file) {
  std::ifstream stream(file);
  int64_t number = 0;
  if (stream >> number) return number;
  return std::nullopt;
}

// Reads the number from a line "KEY NUMBER ...".
std::optional<int64_t> read_field(const fs::path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    std::istringstream words(line);
    std::string name;
    int64_t number = 0;
    if (words >> name >> number && name == key) return number;
  }
  return std::nullopt;
}

std::vector<std::string> split_at(char separator, const std::string& text) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    parts.push_back(part);
  }
  return parts;
}

bool lists_memory(const std::string& comma_separated) {
  return std::ranges::count(split_at(',', comma_separated), "memory") > 0;
}

struct Cgroup {
  fs::path path;
  bool is_v1 = false;
};

// Where both versions are mounted, the memory controller belongs to v1 if v1 lists it.
std::optional<Cgroup> own_cgroup(const fs::path& root) {
  std::optional<Cgroup> unified;
  std::ifstream stream(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(stream, id, ':') && std::getline(stream, controllers, ':') &&
         std::getline(stream, path)) {
    if (lists_memory(controllers)) return Cgroup{.path = path, .is_v1 = true};
    if (controllers.empty()) unified = Cgroup{.path = path};
  }
  return unified;
}

// The folders of the cgroup and of those ancestors that a mount shows. A container's mount starts
// at the container's own cgroup, whatever the host calls that.
std::vector<fs::path> visible_folders(const fs::path& root, const Cgroup& cgroup) {
  std::vector<fs::path> folders;
  std::ifstream stream(root / "proc/self/mountinfo");
  for (std::string line; std::getline(stream, line);) {
    // ID PARENT DEVICE SUBTREE MOUNT_POINT ... - TYPE SOURCE OPTIONS
    const std::vector<std::string> fields = split_at(' ', line);
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (cgroup.is_v1 ? type != "cgroup" || !lists_memory(fields.back()) : type != "cgroup2") {
      continue;
    }
    folders.push_back(root / fs::path(fields[4]).relative_path());
    for (const fs::path& name : cgroup.path.lexically_relative(fields[3])) {
      if (name == "." || name == "..") break;
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

int64_t limit_bytes(const fs::path& folder, bool is_v1) {
  if (is_v1) {
    // The second also covers ancestors that are out of sight.
    return std::min(
        read_number(folder / "memory.limit_in_bytes").value_or(unlimited),
        read_field(folder / "memory.stat", "hierarchical_memory_limit").value_or(unlimited));
  }
  // Past memory.high nothing is killed, but everything is throttled almost to a stop.
  return std::min(read_number(folder / "memory.max").value_or(unlimited),
                  read_number(folder / "memory.high").value_or(unlimited));
}

int64_t held_bytes(const fs::path& folder, bool is_v1) {
  int64_t bytes =
      read_number(folder / (is_v1 ? "memory.usage_in_bytes" : "memory.current")).value_or(0);
  const std::string prefix = is_v1 ? "total_" : "";
  for (const char* droppable : {"active_file", "inactive_file", "slab_reclaimable"}) {
    bytes -= read_field(folder / "memory.stat", prefix + droppable).value_or(0);
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace

MemoryBudget host_memory_budget(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  const std::optional<int64_t> available_kib = read_field(meminfo, "MemAvailable:");
  if (!available_kib) throw std::runtime_error("found no MemAvailable in " + meminfo.string());
  MemoryBudget budget{*available_kib * kibibyte, "this host's free memory"};

  const std::optional<Cgroup> cgroup = own_cgroup(root);
  if (!cgroup) return budget;
  for (const fs::path& folder : visible_folders(root, *cgroup)) {
    const int64_t limit = limit_bytes(folder, cgroup->is_v1);
    const int64_t left = std::max<int64_t>(limit - held_bytes(folder, cgroup->is_v1), 0);
    if (left < budget.available_bytes) {
      budget = {left, fmt::format("a cgroup's memory limit of {} MiB", limit / mebibyte)};
    }
  }
  return budget;
}

std::optional<MemoryBudget> address_space_budget() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur > unlimited) return std::nullopt;
  const auto allowed_bytes = static_cast<int64_t>(limit.rlim_cur);
  const int64_t used_bytes = read_field("/proc/self/status", "VmSize:").value_or(0) * kibibyte;
  return MemoryBudget{std::max<int64_t>(allowed_bytes - used_bytes, 0),
                      fmt::format("`ulimit -v` of {} MiB", allowed_bytes / mebibyte)};
}

int64_t peak_resident_bytes() {
  if (const auto peak_kib = read_field("/proc/self/status", "VmHWM:")) return *peak_kib * kibibyte;
  // Some sandboxes have no VmHWM. This is second best: it carries over from before exec().
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kibibyte;
}

}  // namespace shardlm
