// Which of a command's ranks work, which are lost, and when those are tried again.
#pragma once

#include <chrono>
#include <span>
#include <string>
#include <vector>

#include "launch/hosts/host_settings.h"
#include "launch/watch/loss.h"

namespace shardlm {

class Roster {
 public:
  using Time = std::chrono::milliseconds;

  // So many losses in a row, each soon after a return, leave a rank out for so long.
  static constexpr int most_strikes = 3;
  static constexpr std::chrono::hours time_left_out{1};

  enum class State { working, lost, left_out, back };

  // A rank of the job that the user asked for.
  struct Place {
    std::string host;
    State state = State::working;
    int strikes = 0;
    Time returned{};
    Time next_try{};
  };

  // Without --hosts there is one host, with no name.
  Roster(const std::vector<HostShare>& hosts, Time host_timeout);

  const std::vector<Place>& places() const { return places_; }
  // The places of the next job's ranks.
  std::vector<int> working() const;
  std::vector<HostShare> working_hosts() const;

  // The ranks are those of working(). Returns the places that were lost. The first host's last
  // rank is not, as rank 0 has to be there.
  std::vector<int> lose(std::span<const Loss> losses, Time now);

  // The hosts with a place to try again. Each is to get an answer(). One that is back is tried
  // too, as it may go again before a job can take it.
  std::vector<std::string> due(Time now) const;
  void answer(const std::string& host, bool is_reachable, Time now);

  // Those whose host has not answered lately are lost again.
  void doubt_old_answers(Time now);

  bool has_any_back() const;
  // With those that are back.
  int count_usable() const;
  // Returns their places.
  std::vector<int> take_back(Time now);

 private:
  std::vector<int> places_in(State state) const;
  void strike(Place& place, Time now) const;

  std::vector<Place> places_;
  Time retry_interval_;
  Time probation_;
};

}  // namespace shardlm
