#include "launch/recovery/recovery_log.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <ctime>
#include <iterator>
#include <map>
#include <utility>

#include "launch/failure.h"
#include "launch/output.h"
#include "runtime/console.h"

namespace shardlm {

RecoveryLog::RecoveryLog(const Roster& roster, int min_ranks, LeaderLink& link)
    : roster_(roster),
      link_(link),
      status_{.full_ranks = static_cast<int>(roster.places().size()), .min_ranks = min_ranks} {
  publish();
}

void RecoveryLog::note_new_job(std::string_view fault, const std::vector<int>& returned,
                               Roster::Time now) {
  job_start_ = now;
  status_.is_recovering = true;
  if (!fault.empty()) ++status_.recoveries;
  if (!returned.empty()) ++status_.returns;
  std::vector<std::string> sentences = say_of(returned, "is back", "are back");
  if (!fault.empty()) sentences.emplace(sentences.begin(), fault);
  sentences.push_back("Going on with " + count_working());
  announce(fmt::to_string(fmt::join(sentences, ". ")));
}

void RecoveryLog::note_ready(Roster::Time now) {
  if (!std::exchange(status_.is_recovering, false)) return;
  announce(fmt::format("{} {} ready after {:.1f} s", count_working(),
                       roster_.working().size() == 1 ? "is" : "are",
                       std::chrono::duration<double>(now - job_start_).count()));
}

void RecoveryLog::note_lost(const std::vector<int>& places) {
  std::vector<int> left_out;
  std::ranges::copy_if(places, std::back_inserter(left_out), [&](int place) {
    return roster_.places()[place].state == Roster::State::left_out;
  });
  for (const std::string& start :
       say_of(left_out, "keeps failing, and is", "keep failing, and are")) {
    announce(start + " left out for an hour");
  }
}

void RecoveryLog::publish() {
  status_.hosts.clear();
  status_.missing.clear();
  for (int rank = 0; rank < status_.full_ranks; ++rank) {
    const Roster::Place& place = roster_.places()[rank];
    if (place.state == Roster::State::working) {
      status_.hosts.push_back(place.host);
    } else {
      status_.missing.push_back({rank, place.host, place.state == Roster::State::left_out});
    }
  }
  link_.publish(status_);
}

// With no numbers, as a rank's changes from job to job.
std::vector<std::string> RecoveryLog::say_of(const std::vector<int>& places,
                                             std::string_view of_one,
                                             std::string_view of_several) const {
  std::map<std::string, int> counts;
  for (const int place : places) {
    ++counts[roster_.places()[place].host];
  }
  std::vector<std::string> sentences;
  for (const auto& [host, count] : counts) {
    if (count == std::ranges::count(roster_.places(), host, &Roster::Place::host)) {
      sentences.push_back(fmt::format("{} {}", host, of_one));
    } else {
      sentences.push_back(fmt::format("{}{}{} {}", counted(count, "rank"),
                                      host.empty() ? "" : " on ", host,
                                      count == 1 ? of_one : of_several));
    }
  }
  return sentences;
}

std::string RecoveryLog::count_working() const {
  return fmt::format("{} of {}", roster_.working().size(), counted(status_.full_ranks, "rank"));
}

void RecoveryLog::announce(const std::string& text) {
  constexpr size_t most_kept_events = 16;
  if (status_.events.size() == most_kept_events) status_.events.pop_front();
  status_.events.push_back({std::time(nullptr), text});
  publish();
  print_notice(log_line("recovery", text));
}

}  // namespace shardlm
