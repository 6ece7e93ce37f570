// `train --dry-run`: shows what a run would learn from its data, without loading any weights.
#pragma once

#include <functional>
#include <string_view>

#include "runtime/console.h"
#include "train/trainer.h"

namespace shardlm {

enum class DryRunStyle { plain, colored, json };

// Takes the text piece by piece, as there may be any number of rows.
using TextSink = std::function<void(std::string_view text)>;

// Checks every row, then writes the first few and the totals. JSON has every row's ids and labels.
void write_dry_run(const TrainingJob& job, DryRunStyle style, const TextSink& write,
                   const Console& console);

}  // namespace shardlm
