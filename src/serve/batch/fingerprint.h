// What each line of a job's output says of how it was made, so that a resumed job mixes nothing.
// Users keep these, so what goes into one is fixed for each version. docs/formats.md has the form.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/model.h"
#include "serve/batch/line.h"

namespace shardlm::batch {

constexpr int64_t day_s = 86400;

struct Fingerprint {
  static constexpr uint32_t version = 1;

  uint32_t model = 0;
  uint32_t settings = 0;
  uint32_t line = 0;
  // The date that the template is told, in days since 1970. It is 0 if the template never asks.
  uint32_t day = 0;

  std::string text() const;
  // Nothing unless it is one of this version.
  static std::optional<Fingerprint> parse(std::string_view text);
};

// For a job that starts today, with no `line` yet. It depends on the files' contents and not on
// their place, nor on the cut. `usual` is the request that the flags and the model's config make.
Fingerprint fingerprint_job(const OpenedModel& model, const std::optional<std::string>& adapter,
                            const Defaults& defaults, const Request& usual, bool has_ids);

}  // namespace shardlm::batch
