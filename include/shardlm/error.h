// All that the library throws.
#pragma once

#include <shardlm/export.h>

#include <stdexcept>

namespace shardlm::v1 {

// Such as a rank that stopped answering, or a full disk. Other ranks may not know of it, so end the
// job with MPI_Abort().
class SHARDLM_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Something that the caller can put right; the message names the cause. A collective call throws it
// on every rank alike, and the communicator and the decoder stay usable.
class SHARDLM_API InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardlm::v1
