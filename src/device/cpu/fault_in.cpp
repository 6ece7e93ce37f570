#include "device/cpu/fault_in.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

namespace shardlm {

void fault_in(ThreadTeam& team, std::span<std::byte> memory) {
  constexpr int64_t page_bytes = 2 * mebibyte;
  // MADV_POPULATE_WRITE, which old headers lack. Kernels before 5.14 refuse it, and all still
  // works.
  constexpr int populate_for_writing = 23;
  void* first = memory.data();
  size_t left = memory.size();
  if (std::align(page_bytes, 1, first, left) == nullptr) return;
  const auto bytes = static_cast<int64_t>(left);
  team.for_each(divide_up(bytes, page_bytes), [&](int64_t page) {
    const int64_t offset = page * page_bytes;
    madvise(static_cast<std::byte*>(first) + offset, std::min(page_bytes, bytes - offset),
            populate_for_writing);
  });
}

}  // namespace shardlm
