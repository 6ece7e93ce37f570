#include "device/cpu/streaming.h"

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstring>

namespace shardlm {

void stream_bytes(std::byte* target, const std::byte* source, int64_t count) {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr int64_t width = 16;
  const hn::FixedTag<uint8_t, width> bytes;
  int64_t done = std::min<int64_t>(count, -reinterpret_cast<uintptr_t>(target) % width);
  std::memcpy(target, source, done);
  for (; done + width <= count; done += width) {
    hn::Stream(hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(source + done)), bytes,
               reinterpret_cast<uint8_t*>(target + done));
  }
  std::memcpy(target + done, source + done, count - done);
  hwy::FlushStream();
}

}  // namespace shardlm
