// A device and a communicator that time every call into a Profile, and change no result. A job
// that is not profiled never meets them.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "comm/tensor_link.h"

namespace shardlm {

class Profile;

// Its queues wait for each kernel, and replay nothing, so that each has a time of its own.
std::unique_ptr<Device> profiled(Device& device, Profile& profile);
std::unique_ptr<Communicator> profiled(Communicator& communicator, Profile& profile);

// Makes a link with `open`, on the device's own queue, and times it if `queue` is profiled.
std::unique_ptr<TensorLink> profiled_link(
    Queue& queue, const std::function<std::unique_ptr<TensorLink>(Queue&)>& open);

// These name the work from now on, with string literals. On other queues they do nothing.
void mark_phase(Queue& queue, std::string_view phase);
void mark_part(Queue& queue, std::string_view part);

}  // namespace shardlm
