// infer_tool MODEL FORMAT ID,ID,... OUTPUT [cuda | kv=f32|bf16|q8 | [ASSISTANT] head=ID,ID,...]
// Reads the ids as a prompt, and writes every position's logits as raw f32 [tokens, vocabulary].
// FORMAT is as for --weights, or "own" for a GGUF file's. With a head, it writes the prediction
// head's logits, or the assistant's, after each of those ids, which follow the prompt.
#include <array>
#include <fstream>
#include <iostream>
#include <sstream>

#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"
#include "infer/speculate/assistant_drafter.h"
#include "infer/speculate/head_drafter.h"
#include "infer/tp_decoder.h"
#include "model/families/family.h"
#include "model/gguf/gguf_parameters.h"
#include "model/parameters/ngram_tables.h"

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
  for (const WeightFormat format : model_formats) {
    if (name == name_of(format)) return format;
  }
  return WeightFormat::f32;
}

void append_logits(TpDecoder& decoder, int64_t rows, std::ofstream& output) {
  std::vector<float> logits(rows * decoder.spec().vocabulary);
  decoder.queue().download(decoder.logits({0, rows}), Tensor::dense(logits.data(), DType::f32, rows,
                                                                    decoder.spec().vocabulary));
  decoder.queue().sync();
  output.write(reinterpret_cast<const char*>(logits.data()),
               std::ssize(logits) * size_of(DType::f32));
}

// The first of `next` is the reply's first token, and the others are a draft.
void write_drafts(TpDecoder& decoder, std::span<const int32_t> prompt,
                  std::span<const int32_t> next, std::ofstream& output) {
  const SequenceId id = decoder.scheduler().add(prompt);
  HeadDrafter own(decoder);
  AssistantDrafter assistant(decoder);
  DraftNetwork& head = decoder.spec().assistant ? static_cast<DraftNetwork&>(assistant) : own;
  while (decoder.step() && decoder.take_predictions().empty()) {
    head.start(decoder.take_ended_step().value(), {}, 1);
  }
  decoder.scheduler().append(id, next.front());
  for (size_t drafted = 0; drafted < next.size(); ++drafted) {
    const std::array queries{DraftQuery{id, next.subspan(1, drafted)}};
    drafted == 0 ? head.start(decoder.take_ended_step().value(), queries, 1)
                 : head.extend(queries, 1);
    append_logits(decoder, 1, output);
  }
}

void write_logits(const std::vector<std::string>& arguments) {
  const std::string& folder = arguments.at(1);
  const std::string& option = arguments.back();
  const bool drafts = option.starts_with("head=");
  ModelSpec spec = read_model_spec(folder);
  std::unique_ptr<ParameterSource> parameters = open_checkpoint(folder, spec);
  open_ngram_tables(folder, spec);
  if (drafts && arguments.size() > 6) {
    spec = add_assistant(arguments.at(5), spec);
    parameters = with_prediction_head(std::move(parameters), open_assistant(arguments.at(5), spec));
  } else if (drafts) {
    spec = add_prediction_head(folder, spec);
    parameters = with_prediction_head(std::move(parameters), open_prediction_head(folder, spec));
  }
  const WeightFormat format =
      arguments.at(2) == "own" ? keep_gguf_formats(folder, spec) : parse_format(arguments.at(2));
  if (option.starts_with("kv=")) {
    spec.kv_dtype =
        option == "kv=q8" ? DType::i8 : activation_dtype(parse_format(option.substr(3)));
  }
  const std::vector<int32_t> ids = parse_ids(arguments.at(3));
  const int64_t tokens = std::ssize(ids);

  const auto device = option == "cuda" ? open_cuda_device(0) : open_cpu_device({.threads = 2});
  const auto communicator = single_communicator();
  TpDecoder decoder(*device, *communicator, spec, *parameters,
                    {.format = format,
                     // The head has to follow a prompt from one chunk to the next.
                     .limits = {.tokens = drafts ? 40 : tokens, .sequences = tokens},
                     .kv = {.least_tokens = tokens}});
  std::ofstream output(arguments.at(4), std::ios::binary);
  output.exceptions(std::ios::failbit | std::ios::badbit);
  if (drafts) return write_drafts(decoder, ids, parse_ids(option.substr(5)), output);
  decoder.scheduler().add(ids, /*scores_prompt=*/true);
  decoder.forward_context();
  append_logits(decoder, tokens, output);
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
