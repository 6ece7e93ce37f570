// infer_tool FOLDER f32|bf16|q8|q4 ID,ID,... OUTPUT [cuda]
// Reads the ids as a prompt, and writes every position's logits as raw f32 [tokens, vocabulary].
#include <fstream>
#include <iostream>
#include <sstream>

#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"
#include "infer/tp_decoder.h"
#include "model/families/family.h"

namespace shardlm {
namespace {

std::vector<int32_t> parse_ids(const std::string& text) {
  std::vector<int32_t> ids;
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');) {
    ids.push_back(std::stoi(item));
  }
  return ids;
}

WeightFormat parse_format(const std::string& name) {
  for (const WeightFormat format : {WeightFormat::bf16, WeightFormat::q8, WeightFormat::q4}) {
    if (name == name_of(format)) return format;
  }
  return WeightFormat::f32;
}

void write_logits(const std::vector<std::string>& arguments) {
  const ModelSpec spec = read_model_spec(arguments.at(1));
  const std::vector<int32_t> ids = parse_ids(arguments.at(3));
  const int64_t tokens = std::ssize(ids);

  const auto device =
      arguments.back() == "cuda" ? open_cuda_device(0) : open_cpu_device({.threads = 2});
  const auto communicator = single_communicator();
  TpDecoder decoder(*device, *communicator, spec, *open_checkpoint(arguments.at(1), spec),
                    {.format = parse_format(arguments.at(2)),
                     .limits = {.tokens = tokens, .sequences = tokens},
                     .kv = {.least_tokens = tokens}});
  decoder.scheduler().add(ids, /*scores_prompt=*/true);
  decoder.forward_context();

  std::vector<float> logits(tokens * spec.vocabulary);
  decoder.queue().download(decoder.logits({0, tokens}),
                           Tensor::dense(logits.data(), DType::f32, tokens, spec.vocabulary));
  decoder.sync();
  std::ofstream output(arguments.at(4), std::ios::binary);
  output.exceptions(std::ios::failbit | std::ios::badbit);
  output.write(reinterpret_cast<const char*>(logits.data()),
               std::ssize(logits) * size_of(DType::f32));
}

}  // namespace
}  // namespace shardlm

int main(int count, char** arguments) {
  try {
    shardlm::write_logits({arguments, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
