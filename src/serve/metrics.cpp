#include "serve/metrics.h"

#include <fmt/format.h>
#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>

namespace shardlm {
namespace {

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP shardlm_{0} {1}\n# TYPE shardlm_{0} {2}\n", name, help, type);
}

// Each sample is its labels and its value.
std::string family(std::string_view name, std::string_view help,
                   std::initializer_list<std::pair<std::string_view, int64_t>> samples) {
  std::string text = heading(name, name.ends_with("_total") ? "counter" : "gauge", help);
  for (const auto& [labels, value] : samples) {
    text += fmt::format("shardlm_{}{} {}\n", name, labels, value);
  }
  return text;
}

std::string single(std::string_view name, std::string_view help, int64_t value) {
  return family(name, help, {{"", value}});
}

std::string responses(const Metrics& metrics) {
  std::string text = heading("http_responses_total", "counter",
                             "Responses by route and status. 499 is for a client that hung up.");
  for (const auto& [key, count] : metrics.responses) {
    text += fmt::format("shardlm_http_responses_total{{route=\"{}\",status=\"{}\"}} {}\n",
                        key.first, key.second, count);
  }
  return text;
}

std::string buckets(std::string_view name, std::string_view help, const Histogram& histogram) {
  std::string text = heading(name, "histogram", help);
  for (size_t index = 0; index < Histogram::bounds_s.size(); ++index) {
    text += fmt::format("shardlm_{}_bucket{{le=\"{}\"}} {}\n", name, Histogram::bounds_s[index],
                        histogram.within[index]);
  }
  return text + fmt::format(
                    "shardlm_{0}_bucket{{le=\"+Inf\"}} {1}\n"
                    "shardlm_{0}_sum {2}\n"
                    "shardlm_{0}_count {1}\n",
                    name, histogram.count, histogram.sum_s);
}

std::string recovery_text(const RecoveryStatus& status) {
  const int64_t left_out =
      std::ranges::count(status.missing, true, &RecoveryStatus::Missing::is_left_out);
  return family("ranks", "Ranks: in the job, lost and tried again, or left out for failing.",
                {{R"({state="working"})", std::ssize(status.hosts)},
                 {R"({state="lost"})", std::ssize(status.missing) - left_out},
                 {R"({state="left_out"})", left_out}}) +
         single("recovering", "1 while requests wait for a new job to load.",
                status.is_recovering ? 1 : 0) +
         single("recoveries_total", "Jobs started after a fault.", status.recoveries) +
         single("returns_total", "Jobs that took lost ranks back.", status.returns);
}

}  // namespace

void Histogram::add(double seconds) {
  for (size_t index = 0; index < bounds_s.size(); ++index) {
    if (seconds <= bounds_s[index]) ++within[index];
  }
  ++count;
  sum_s += seconds;
}

std::string prometheus_text(const Metrics& metrics, const std::optional<RecoveryStatus>& recovery) {
  return single("requests_running", "Requests in the batch.", metrics.runner.running) +
         single("requests_waiting", "Requests queued for a place in the batch.", metrics.waiting) +
         family("requests_total", "Requests by how they ended. Each choice of each prompt is one.",
                {{R"({outcome="stop"})", metrics.stopped},
                 {R"({outcome="length"})", metrics.cut_short},
                 {R"({outcome="cancelled"})", metrics.cancelled},
                 {R"({outcome="error"})", metrics.failed},
                 {R"({outcome="refused"})", metrics.refused},
                 {R"({outcome="invalid"})", metrics.invalid}}) +
         responses(metrics) +
         single("prompt_tokens_total", "Tokens of the prompts that were accepted.",
                metrics.prompt_tokens) +
         single("cached_prompt_tokens_total", "Those of them that came from the prefix cache.",
                metrics.cached_prompt_tokens) +
         single("loaded_prompt_tokens_total", "Tokens whose pages were loaded from the disk.",
                metrics.runner.loaded_prompt_tokens) +
         single("generated_tokens_total", "Tokens generated.", metrics.generated_tokens) +
         single("drafted_tokens_total", "Guessed tokens that were checked, in finished replies.",
                metrics.drafted_tokens) +
         single("accepted_tokens_total", "Those of them that were right.",
                metrics.accepted_tokens) +
         single("steps_total", "Forward passes of the model.", metrics.runner.steps) +
         single("preemptions_total", "Times that a request gave up its KV pages to another.",
                metrics.runner.preemptions) +
         family("kv_pages", "KV pages: used by requests, kept for their prefix, or free.",
                {{R"({state="used"})", metrics.runner.used_pages},
                 {R"({state="cached"})", metrics.runner.cached_pages},
                 {R"({state="free"})", metrics.runner.free_pages}}) +
         buckets("time_to_first_token_seconds", "From being queued to the first token.",
                 metrics.first_token) +
         buckets("request_duration_seconds", "From being queued to the last token.",
                 metrics.duration) +
         (recovery ? recovery_text(*recovery) : "");
}

}  // namespace shardlm
