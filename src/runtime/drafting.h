// Finds what is to draft for a model, makes room for it, and starts it beside the decoder.
#pragma once

#include <memory>
#include <string>

#include "infer/speculate/speculator.h"
#include "runtime/model.h"

namespace shardlm {

// Adds what `settings.draft` asks for. Throws InputError for a draft model that does not suit.
void open_drafters(const ModelSettings& settings, const Console& console, bool on_host,
                   OpenedModel& model);

// Collective. Takes the prediction head or the assistant away, with a note, if some rank lacks it,
// or if the model would not fit with it or have a shorter context. It must cost nothing but time.
ModelSpec keep_head_if_it_fits(const Rank& rank, const ModelSpec& spec,
                               const DecoderSettings& settings);

// What rank 0 needs for it beside a decoder with these settings. It has a page for each of those.
RankMemory draft_model_memory(const OpenedModel& draft, const DecoderSettings& target,
                              bool on_host);

// Null if the model does not speculate, and on any rank but the first.
std::unique_ptr<Speculator> load_speculator(const OpenedModel& model, TpDecoder& decoder);

}  // namespace shardlm
