#include "launch/hosts/host_settings.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/parsing.h"

namespace shardlm {
namespace {

// Neither ssh, nor a shell, nor MPI's launcher can take such a name for anything else.
bool is_host_name(std::string_view name) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("._-@").find(letter) != std::string::npos;
  };
  return !name.empty() && std::ranges::all_of(name, is_plain) && !name.starts_with('-') &&
         !name.starts_with('@') && !name.ends_with('@') && std::ranges::count(name, '@') <= 1 &&
         name.find("@-") == std::string::npos;
}

int total_of(const std::vector<HostShare>& hosts) {
  int total = 0;
  for (const HostShare& host : hosts) {
    total += host.ranks;
  }
  return total;
}

}  // namespace

void HostSettings::set_hosts(std::string_view list, int most_ranks) {
  listed.clear();
  has_counts = list.find(':') != std::string::npos;
  for (const std::string_view item : split_at_commas(list)) {
    const size_t colon = item.find(':');
    HostShare host{std::string(item.substr(0, colon))};
    if (!is_host_name(host.name)) {
      throw InputError("'{}' is not a host. Write a name or an IPv4 address, as in a,user@b,c:2",
                       item);
    }
    if (colon != std::string::npos) {
      host.ranks = parse_number<int>(item.substr(colon + 1), {1, static_cast<double>(most_ranks)});
    }
    if (std::ranges::count(listed, host.name, &HostShare::name) != 0) {
      throw InputError("{0} is there twice. For two ranks on it, write {0}:2", host.name);
    }
    listed.push_back(host);
    if (total_of(listed) > most_ranks)
      throw InputError("there can be at most {} ranks", most_ranks);
  }
}

int HostSettings::rank_count(std::optional<int> asked) const {
  if (listed.empty()) return asked.value_or(1);
  const int total = total_of(listed);
  if (!asked) return total;
  if (has_counts ? *asked != total : *asked < total) {
    throw InputError("--hosts needs {}{} ranks, but the other flags ask for {}. Make them agree",
                     has_counts ? "" : "at least ", total, *asked);
  }
  return *asked;
}

std::vector<HostShare> HostSettings::deal(int ranks) const {
  if (has_counts && ranks > total_of(listed)) {
    throw InputError("--hosts has room for {} ranks, not {}. Raise its counts, or leave them out",
                     total_of(listed), ranks);
  }
  std::vector<HostShare> dealt;
  for (const HostShare& host : listed) {
    if (ranks == 0) break;
    const auto hosts_left = static_cast<int>(listed.size() - dealt.size());
    const int even_share = (ranks + hosts_left - 1) / hosts_left;
    dealt.push_back({host.name, has_counts ? std::min(host.ranks, ranks) : even_share});
    ranks -= dealt.back().ranks;
  }
  return dealt;
}

}  // namespace shardlm
