#include "launch/recovery/roster.h"

#include <algorithm>
#include <ranges>

namespace shardlm {
namespace {

bool is_due(const Roster::Place& place, Roster::Time now) {
  return place.state != Roster::State::working && now >= place.next_try;
}

}  // namespace

Roster::Roster(const std::vector<HostShare>& hosts, Time host_timeout)
    : retry_interval_(std::min<Time>(host_timeout, std::chrono::seconds(5))),
      probation_(10 * host_timeout) {
  for (const HostShare& host : hosts) {
    places_.insert(places_.end(), host.ranks, {.host = host.name});
  }
}

std::vector<int> Roster::places_in(State state) const {
  std::vector<int> found;
  for (int place = 0; place < std::ssize(places_); ++place) {
    if (places_[place].state == state) found.push_back(place);
  }
  return found;
}

std::vector<int> Roster::working() const {
  return places_in(State::working);
}

std::vector<HostShare> Roster::working_hosts() const {
  std::vector<HostShare> hosts;
  for (const int place : working()) {
    const std::string& name = places_[place].host;
    if (hosts.empty() || hosts.back().name != name) hosts.push_back({name, 0});
    ++hosts.back().ranks;
  }
  return hosts;
}

std::vector<int> Roster::lose(std::span<const Loss> losses, Time now) {
  const std::vector<int> job = working();
  std::vector<int> lost;
  for (const Loss& loss : losses) {
    for (const int place : job | std::views::reverse) {
      const bool is_meant =
          loss.rank ? place == job.at(*loss.rank) : places_[place].host == loss.host;
      if (!is_meant || places_[place].state != State::working) continue;
      if (places_[place].host == places_.front().host && working_hosts().front().ranks == 1) break;
      strike(places_[place], now);
      lost.push_back(place);
      if (!loss.is_whole_host) break;
    }
  }
  std::ranges::sort(lost);
  return lost;
}

void Roster::strike(Place& place, Time now) const {
  if (now - place.returned > probation_) place.strikes = 0;
  const bool is_left_out = ++place.strikes >= most_strikes;
  place.state = is_left_out ? State::left_out : State::lost;
  place.next_try = now + (is_left_out ? time_left_out : retry_interval_);
}

std::vector<std::string> Roster::due(Time now) const {
  std::vector<std::string> hosts;
  for (const Place& place : places_) {
    if (is_due(place, now) && (hosts.empty() || hosts.back() != place.host)) {
      hosts.push_back(place.host);
    }
  }
  return hosts;
}

void Roster::answer(const std::string& host, bool is_reachable, Time now) {
  for (Place& place : places_) {
    if (place.host != host || !is_due(place, now)) continue;
    place.state = is_reachable ? State::back : State::lost;
    place.next_try = now + retry_interval_;
  }
}

void Roster::doubt_old_answers(Time now) {
  for (Place& place : places_) {
    if (place.state == State::back && now > place.next_try + retry_interval_) {
      place.state = State::lost;
    }
  }
}

int Roster::count_usable() const {
  return static_cast<int>(working().size() + places_in(State::back).size());
}

bool Roster::has_any_back() const {
  return std::ranges::count(places_, State::back, &Place::state) > 0;
}

std::vector<int> Roster::take_back(Time now) {
  std::vector<int> returned = places_in(State::back);
  for (const int place : returned) {
    places_[place].state = State::working;
    places_[place].returned = now;
  }
  return returned;
}

}  // namespace shardlm
