#include "measure/scaling/finding.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <tuple>

#include "base/integers.h"
#include "measure/scaling/figures.h"
#include "runtime/console.h"

namespace shardlm {
namespace {

// The fewest ranks win that come within this part of the highest speed.
constexpr double near_in_speed = 0.10;
// On those ranks, strategies within this part of each other's speed or memory count as equal.
constexpr double tied_within = 0.05;
// A run still scales if it has this part of the ideal speed, and of the ideal gain over a smaller
// one. The two agree where the ranks double.
constexpr double good_efficiency = 0.75;
constexpr double good_part_of_gain = 0.5;

std::string job_value(const ScalingResults& results, std::string_view name) {
  const auto found = std::ranges::find(results.job, name, &JobEntry::first);
  return found == results.job.end() ? "" : found->second;
}

std::string compared_speed(const Figures& run, const Figures& base) {
  const double gain = run.tokens_per_s / base.tokens_per_s - 1;
  if (std::abs(gain) < 0.005) return "no faster";
  return gain > 0 ? fmt::format("only {} faster", as_percent(gain))
                  : fmt::format("{} slower", as_percent(-gain));
}

struct LimitClause {
  ScalingLimit limit = ScalingLimit::unknown;
  std::string text;
};

class FindingWriter {
 public:
  explicit FindingWriter(const ScalingResults& results)
      : results_(results), runs_(figures_of(results)) {
    const std::string batch = job_value(results, "batch");
    std::from_chars(batch.data(), batch.data() + batch.size(), batch_rows_);
  }

  ScalingFinding write() const {
    if (runs_.empty()) return {.text = "No run finished, so there is nothing to recommend."};
    const double least_speed =
        (1 - near_in_speed) * std::ranges::max(runs_, {}, &Figures::tokens_per_s).tokens_per_s;
    std::vector<Figures> near = runs_;
    std::erase_if(near, [&](const Figures& run) { return run.tokens_per_s < least_speed; });
    std::ranges::sort(near, {}, [](const Figures& run) {
      return std::tuple(run.cell->ranks, -run.tokens_per_s, run.cell->strategy);
    });
    const Figures& quickest = near.front();
    const bool is_alone = quickest.cell->ranks == 1;
    const Figures& best = is_alone ? best_to_grow(near) : leanest_of(near);

    std::string figures = rounded(best.tokens_per_s) + " tokens/s";
    if (results_.is_weak && batch_rows_ > 0) {
      figures += fmt::format(" with {} for each rank", counted(batch_rows_, "row"));
    }
    if (!is_alone && &best != &quickest) {
      figures += fmt::format(", within {} of {} in {} less memory", as_percent(tied_within),
                             name_of(quickest.cell->strategy),
                             as_percent(1 - best.peak_rss_mb / quickest.peak_rss_mb));
    }
    const LimitClause clause = limit_of(best);
    return {best.cell, clause.limit,
            fmt::format("Use {} on {} ({}); {}.", name_of(best.cell->strategy),
                        counted(best.cell->ranks, "rank"), figures, clause.text)};
  }

 private:
  // In these two, `near` starts with the fewest ranks, the fastest first. One rank shards nothing,
  // so only noise parts its strategies, and the limit should be that of the best on more.
  const Figures& best_to_grow(const std::vector<Figures>& near) const {
    return *std::ranges::max_element(near, {}, [&](const Figures& alone) {
      if (alone.cell->ranks > 1) return -1.0;
      double speed = 0;
      for (const Figures& run : runs_) {
        const bool is_larger = run.cell->strategy == alone.cell->strategy && run.cell->ranks > 1;
        if (is_larger) speed = std::max(speed, run.tokens_per_s);
      }
      return speed;
    });
  }

  const Figures& leanest_of(const std::vector<Figures>& near) const {
    const Figures* best = &near.front();
    // A GPU's memory is not measured.
    if (job_value(results_, "device") == "cuda") return *best;
    for (const Figures& run : near) {
      if (run.cell->ranks == near.front().cell->ranks &&
          run.tokens_per_s >= (1 - tied_within) * near.front().tokens_per_s &&
          run.peak_rss_mb < (1 - tied_within) * best->peak_rss_mb) {
        best = &run;
      }
    }
    return *best;
  }

  // By the same strategy's first larger run that does not scale, or else by the one before.
  LimitClause limit_of(const Figures& best) const {
    const Figures* smaller = nullptr;
    const Figures* largest = &best;
    std::string comparison;
    for (const Figures& run : runs_) {
      if (run.cell->strategy != best.cell->strategy) continue;
      if (run.cell->ranks < best.cell->ranks) smaller = &run;
      if (run.cell->ranks <= best.cell->ranks) continue;
      largest = &run;
      comparison = fmt::format("on {} ranks it is {}", run.cell->ranks, compared_speed(run, best));
      if (!scales(run, best)) return explain(run, &best, comparison + ", and");
    }
    for (const Cell& cell : results_.cells) {
      if (cell.strategy == best.cell->strategy && cell.ranks > largest->cell->ranks) {
        return explain_failure(cell);
      }
    }
    if (largest != &best) {
      return {ScalingLimit::none,
              fmt::format("nothing limits it yet: {}, in step with the ranks", comparison)};
    }
    return smaller != nullptr ? limit_at_the_end(best, *smaller) : limit_of_lone(best);
  }

  static bool scales(const Figures& run, const Figures& base) {
    const double ideal_gain = static_cast<double>(run.cell->ranks) / base.cell->ranks - 1;
    return efficiency_over(run, base) >= good_efficiency &&
           run.tokens_per_s / base.tokens_per_s - 1 >= good_part_of_gain * ideal_gain &&
           !run.cell->measured->shares_cores && !has_other_processor(run, base);
  }

  static LimitClause explain_failure(const Cell& cell) {
    const auto says = [&](const char* words) {
      return cell.error.find(words) != std::string::npos;
    };
    if (says("not enough memory") || says("out of memory")) {
      return {ScalingLimit::memory,
              fmt::format("memory limits it: the run on {} ranks did not fit", cell.ranks)};
    }
    return {ScalingLimit::failure,
            fmt::format("whether more would help is not known, as the run on {} ranks failed",
                        cell.ranks)};
  }

  LimitClause limit_at_the_end(const Figures& best, const Figures& smaller) const {
    const std::string gain =
        fmt::format("it is {:.2f}x as fast as on {}", best.tokens_per_s / smaller.tokens_per_s,
                    counted(smaller.cell->ranks, "rank"));
    if (!scales(best, smaller)) return explain(best, &smaller, gain + ", and");
    if (!results_.is_weak && batch_rows_ > 0 && batch_rows_ <= best.cell->ranks) {
      return {ScalingLimit::batch,
              fmt::format("the batch limits it: {}, but a batch of {} has none for more ranks",
                          gain, counted(batch_rows_, "row"))};
    }
    return {ScalingLimit::none,
            fmt::format("nothing limits it yet: {}, and was not measured on more", gain)};
  }

  LimitClause limit_of_lone(const Figures& best) const {
    if (best.cell->measured->shares_cores || 1 - best.communication_share < good_efficiency) {
      return explain(best, nullptr, "it");
    }
    return {ScalingLimit::unknown, "it ran on no other rank count, so what limits it is not known"};
  }

  static double efficiency_over(const Figures& run, const Figures& base) {
    return run.efficiency / base.efficiency;
  }

  static bool has_other_processor(const Figures& run, const Figures& base) {
    return run.cell->measured->processor != base.cell->measured->processor;
  }

  // The mean rank's rows over those of the fullest, for which the others wait.
  double balance_of(const Figures& run) const {
    if (results_.is_weak || batch_rows_ <= 0) return 1;
    return static_cast<double>(batch_rows_) / round_up(batch_rows_, run.cell->ranks);
  }

  // Why `run` falls short of the ideal gain over `base`, or of a run with no waits. Its efficiency
  // is a product of three factors, and the smallest is to blame. `subject` leads to a verb.
  LimitClause explain(const Figures& run, const Figures* base, const std::string& subject) const {
    const auto clause = [&](ScalingLimit limit, std::string_view cause, std::string_view evidence) {
      return LimitClause{limit, fmt::format("{}: {} {}", cause, subject, evidence)};
    };
    if (run.cell->measured->shares_cores) {
      return clause(ScalingLimit::shared_cores, "shared cores limit it",
                    "has more threads than cores");
    }
    if (base != nullptr && has_other_processor(run, *base)) {
      return clause(ScalingLimit::unknown, "what limits it is not known",
                    "ran on another processor");
    }
    const auto busy_share = [](const Figures& each) {
      return std::max(1 - each.communication_share, 0.01);
    };
    const double busy = busy_share(run) / (base != nullptr ? busy_share(*base) : 1);
    const double balance = balance_of(run) / (base != nullptr ? balance_of(*base) : 1);
    // A rank that is short of rows waits in a collective, which counts as communication.
    const double exchange = busy / balance;
    const double computation = base != nullptr ? efficiency_over(run, *base) / busy : 1;
    const bool has_idle_ranks = balance_of(run) < 1 && batch_rows_ < run.cell->ranks;
    if (has_idle_ranks || (balance < 1 && balance <= std::min(exchange, computation))) {
      return clause(ScalingLimit::batch, "the batch limits it",
                    fmt::format("has {} to divide among {} ranks", counted(batch_rows_, "row"),
                                run.cell->ranks));
    }
    if (exchange <= computation) {
      return clause(ScalingLimit::communication, "communication limits it",
                    fmt::format("spends {} of a step exchanging or waiting",
                                as_percent(run.communication_share)));
    }
    return clause(ScalingLimit::computation, "each rank's own work limits it",
                  fmt::format("a rank computes {} fewer tokens a second, its waits aside",
                              as_percent(1 - computation)));
  }

  const ScalingResults& results_;
  std::vector<Figures> runs_;
  // Of each rank in a weak study. 0 if the study does not say.
  int batch_rows_ = 0;
};

}  // namespace

std::string_view name_of(ScalingLimit limit) {
  return std::array{"none",        "communication", "shared_cores", "batch",
                    "computation", "memory",        "failure",      "unknown"}
      .at(static_cast<size_t>(limit));
}

ScalingFinding finding_of(const ScalingResults& results) {
  return FindingWriter(results).write();
}

}  // namespace shardlm
