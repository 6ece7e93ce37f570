// The engine's decoder for a caller's settings, with the model's files for text.
#pragma once

#include <shardlm/generate.h>

#include <memory>
#include <optional>

#include "api/member.h"
#include "infer/sample/sampling.h"
#include "infer/tp_decoder.h"
#include "text/text_files.h"

namespace shardlm::v1 {

class LoadedModel {
 public:
  // Collective.
  LoadedModel(Communicator& communicator, const DecoderSettings& settings);

  shardlm::TpDecoder& decoder() { return *decoder_; }
  const TextFiles& text_files() const { return text_files_; }
  // Read when they are first needed, as token ids need neither.
  const Tokenizer& tokenizer();
  const ChatTemplate& chat_template();

 private:
  Member member_;
  TextFiles text_files_;
  std::unique_ptr<shardlm::TpDecoder> decoder_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
};

// Throws InputError for a value out of range.
shardlm::Sampling for_engine(const Sampling& sampling);

}  // namespace shardlm::v1
