// What a checkpoint remembers of its run's settings, and what a resumed run may change.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/parameters/parameter_source.h"
#include "train/data/corpus.h"

namespace shardlm {

// By the flags' names. Keys and values are part of the checkpoint's format.
using RunIdentity = std::map<std::string, std::string>;

// `base` has the weights that the run started from.
RunIdentity identify_run(const TrainSettings& settings, const ModelSpec& spec,
                         const ParameterSource& base, const Corpus& data);

// Throws InputError for a change that the saved state cannot follow. Returns a notice for each of
// the others, such as a new learning rate.
std::vector<std::string> compare_runs(RunIdentity saved, const RunIdentity& present,
                                      const Corpus& data);

// Whether shardlm 0.1 saved it, which read text and masks by other rules, and kept rows without
// targets in its batches.
bool has_first_reading(const RunIdentity& saved);

}  // namespace shardlm
