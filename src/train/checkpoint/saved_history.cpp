#include "train/checkpoint/saved_history.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <utility>

#include "base/checksum.h"

namespace shardlm {
namespace {

constexpr auto saved_losses =
    std::to_array<std::pair<const char*, std::optional<LossAt> RunHistory::*>>(
        {{"first_loss", &RunHistory::first_loss},
         {"last_loss", &RunHistory::last_loss},
         {"first_eval", &RunHistory::first_eval},
         {"last_eval", &RunHistory::last_eval},
         {"best_eval", &RunHistory::best_eval}});

}  // namespace

Json history_as_json(const RunHistory& history) {
  Json saved{{"evaluated", history.evaluated},
             {"evals_since_best", history.evals_since_best},
             {"keeps_best", history.keeps_best}};
  std::string text =
      fmt::format("{}\n{}\n{}\n", history.evaluated, history.evals_since_best, history.keeps_best);
  for (const auto& [key, member] : saved_losses) {
    const std::optional<LossAt>& value = history.*member;
    if (!value) continue;
    saved[key] = {{"step", value->step}, {"loss", value->loss}};
    text += fmt::format("{} {} {:a}\n", key, value->step, value->loss);
  }
  saved["checksum"] = fmt::format("{:016x}", checksum_of(std::as_bytes(std::span(text))));
  return saved;
}

RunHistory read_history(const JsonObject& saved) {
  RunHistory history{.evaluated = saved.get<std::string>("evaluated"),
                     .evals_since_best = saved.get<int64_t>("evals_since_best"),
                     .keeps_best = saved.get<bool>("keeps_best")};
  for (const auto& [key, member] : saved_losses) {
    if (const auto value = saved.find<JsonObject>(key)) {
      history.*member = LossAt{value->get<int64_t>("step"), value->get<double>("loss")};
    }
  }
  if (history_as_json(history).at("checksum") != saved.get<std::string>("checksum")) {
    saved.fail("checksum", "is not the one that was saved, so the file is damaged");
  }
  return history;
}

}  // namespace shardlm
