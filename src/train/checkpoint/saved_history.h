// A run's history as a member of state.json.
#pragma once

#include "formats/json/json_object.h"
#include "train/run_history.h"

namespace shardlm {

// It has a checksum of its own, so that versions which know no history can still resume.
Json history_as_json(const RunHistory& history);

// Throws InputError if it is damaged.
RunHistory read_history(const JsonObject& saved);

}  // namespace shardlm
