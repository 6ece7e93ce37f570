// What turns requests into replies, many at a time: a Generator, or something that stands for one.
#pragma once

#include "infer/request.h"

namespace shardlm {

using RequestId = int64_t;

class Replier {
 public:
  virtual ~Replier() = default;

  // Queues a request that has passed check_request(). The listener hears of it as `index`, from
  // step() alone, and must last until the request has ended or is cancelled.
  virtual RequestId start(Request request, const Listener& listener, size_t index) = 0;

  // Returns false if it had ended already. Not to be called by a listener.
  virtual bool cancel(RequestId id) = 0;

  // Takes the open requests about one step of the model further.
  virtual void step() = 0;

  virtual bool is_idle() const = 0;
};

}  // namespace shardlm
