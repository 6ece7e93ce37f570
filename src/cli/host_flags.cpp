#include "cli/host_flags.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <sstream>

#include "base/error.h"
#include "cli/shared_flags.h"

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

HostShare parse_host(std::string_view item) {
  const size_t colon = item.find(':');
  HostShare host{std::string(item.substr(0, colon))};
  if (!is_host_name(host.name)) {
    throw InputError("'{}' is not a host. Write a name or an IPv4 address, as in a,user@b,c:2",
                     item);
  }
  if (colon != std::string::npos) {
    host.ranks = parse_number<int>(item.substr(colon + 1), {1, max_ranks});
  }
  return host;
}

int total_of(const std::vector<HostShare>& hosts) {
  int total = 0;
  for (const HostShare& host : hosts) {
    total += host.ranks;
  }
  return total;
}

std::vector<HostShare> parse_hosts(std::string_view text) {
  std::vector<HostShare> hosts;
  for (const std::string_view item : split_at_commas(text)) {
    const HostShare host = parse_host(item);
    if (std::ranges::count(hosts, host.name, &HostShare::name) != 0) {
      throw InputError("{0} is there twice. For two ranks on it, write {0}:2", host.name);
    }
    hosts.push_back(host);
    if (total_of(hosts) > max_ranks) throw InputError("there can be at most {} ranks", max_ranks);
  }
  return hosts;
}

std::string required(const std::string& text) {
  if (text.find_first_not_of(" \t\n\v\f\r") == std::string::npos) throw InputError("it is empty");
  return text;
}

std::chrono::milliseconds in_milliseconds(double seconds) {
  return std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

}  // namespace

void HostFlags::add_to(Flags& flags) {
  flags.add({"--hosts", "A,B:2,...",
             "Start the ranks on these hosts over ssh. The first is this machine"},
            [this](const std::string& text) {
              listed = parse_hosts(text);
              has_counts = text.find(':') != std::string::npos;
            });
  flags.add({"--interface", "NAME|SUBNET", "The network between the hosts: eth0, or 10.0.0.0/24"},
            [this](const std::string& text) { interface = required(text); });
  flags.add({"--install-path", "PATH", "Where the other hosts have shardlm (default: as here)"},
            [this](const std::string& text) { install_path = required(text); });
  flags.add({"--ssh", "COMMAND", "How to log in to a host, as in 'ssh -p 2222' (default: ssh)"},
            [this](const std::string& text) {
              std::istringstream words(required(text));
              ssh.assign(std::istream_iterator<std::string>(words), {});
            });
  flags.add_number(
      {"--host-timeout", "SECONDS", "End the job if a rank is frozen or cut off so long"},
      host_timeout_s, {1, 1e6});
  flags.add_number({"--start-timeout", "SECONDS", "How long the ranks may take to find each other"},
                   start_timeout_s, {1, 1e6});
}

int HostFlags::rank_count(std::optional<int> asked) const {
  if (listed.empty()) return asked.value_or(1);
  const int total = total_of(listed);
  if (!asked) return total;
  if (has_counts ? *asked != total : *asked < total) {
    throw InputError("--hosts needs {}{} ranks, but the other flags ask for {}. Make them agree",
                     has_counts ? "" : "at least ", total, *asked);
  }
  return *asked;
}

std::vector<HostShare> HostFlags::deal(int ranks) const {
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

std::chrono::milliseconds HostFlags::host_timeout() const {
  return in_milliseconds(host_timeout_s);
}

std::chrono::milliseconds HostFlags::start_timeout() const {
  return in_milliseconds(start_timeout_s);
}

}  // namespace shardlm
