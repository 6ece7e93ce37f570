// Times a device's kernels on made-up weights, for a fraction of a second each.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "device/device.h"
#include "model/spec.h"

namespace shardlm {

// Each call is collective, and the ranks run at the same time, so that what they take from each
// other shows. A "product" is one multiplication and addition.
class SpeedTrial {
 public:
  SpeedTrial(Communicator& communicator, Device& device, int threads, WeightFormat format);

  // Of a matrix with many tokens, as in a prompt.
  double products_per_s();

  // Of weights that meet one token, as in generation. It reads about `bytes` over and over, or
  // fewer if memory is short.
  double read_bytes_per_s(int64_t bytes);

  // Of the elements that are normalized and rounded before a product, however few rows it has.
  double inputs_per_s();

  // Of a prompt's queries with its keys and values.
  double attention_products_per_s(const AttentionSpec& spec, DType kv_dtype);

 private:
  Tensor random_tensor(int64_t rows, int64_t columns);
  Tensor tensor_of(std::vector<int32_t> values);
  std::byte* allocate(int64_t bytes);
  Linear random_linear(int64_t outputs);
  double calls_per_s(double seconds, const std::function<void()>& call);

  Communicator& communicator_;
  Device& device_;
  WeightFormat format_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Queue> queue_;
  Linear linear_;
};

}  // namespace shardlm
