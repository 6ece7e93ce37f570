// A CPU that behaves like a GPU: its queue runs nothing until it is waited on, and a replay
// repeats what was recorded. A missing sync then changes the result.
#pragma once

#include <cstdint>
#include <memory>

#include "device/device.h"

namespace shardlm::test {

// Adds one to `repeats` for each replay that does not call its work.
std::unique_ptr<Device> deferred(std::unique_ptr<Device> host_device, int64_t& repeats);

}  // namespace shardlm::test
