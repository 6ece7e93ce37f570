#include "device/cuda/workspace.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace shardlm::gpu {

Workspace::Workspace(std::unique_ptr<Stream> stream)
    : stream_(std::move(stream)), counters_(stream_->allocate(counter_count * sizeof(uint32_t))) {}

std::byte* Workspace::scratch(int64_t bytes) {
  if (bytes > scratch_bytes_) {
    invariant(!is_recording_, "a replayed step needs the same scratch memory each time");
    // Queued and recorded kernels hold the old address.
    stream_->sync();
    forget_recordings();
    const int64_t new_bytes = std::max(bytes, scratch_bytes_ + (scratch_bytes_ / 4));
    scratch_.reset();
    scratch_bytes_ = 0;
    scratch_ = stream_->allocate(new_bytes);
    scratch_bytes_ = new_bytes;
  }
  return scratch_.get();
}

void Workspace::replay(int64_t key, const std::function<void()>& work) {
  if (!recordings_.contains(key)) {
    work();
    recordings_[key] = nullptr;
    return;
  }
  std::function<void()>& recording = recordings_[key];
  if (!recording) {
    is_recording_ = true;
    try {
      recording = stream_->record(work);
    } catch (...) {
      is_recording_ = false;
      throw;
    }
    is_recording_ = false;
  }
  recording();
}

void Workspace::forget_recordings() {
  for (auto& [key, recording] : recordings_) {
    recording = nullptr;
  }
}

}  // namespace shardlm::gpu
