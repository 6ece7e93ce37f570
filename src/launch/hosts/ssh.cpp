#include "launch/hosts/ssh.h"

#include <fmt/format.h>
#include <algorithm>
#include <iterator>
#include <list>
#include <span>
#include <sstream>
#include <system_error>

#include "base/error.h"
#include "base/host_name.h"
#include "base/shell_word.h"
#include "base/version.h"
#include "launch/hosts/network.h"
#include "launch/process/child_process.h"
#include "launch/process/mpiexec.h"
#include "launch/signals.h"
#include "launch/terminal.h"
#include "launch/watch/waiting.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// What ssh exits with when it is not the command that failed.
constexpr int ssh_failure = 255;

// For sh, whatever the user's shell is. $0 is the program, its folder, or the prefix above that.
constexpr std::string_view run_script =
    R"(p=$0; for f in "$0/shardlm" "$0/bin/shardlm"; do test -f "$f" && p=$f; done; exec "$p" "$@")";
constexpr std::string_view caller_script = R"(echo "caller $SSH_CONNECTION" >&2)";

std::string install_path(const HostSettings& settings) {
  return settings.install_path.value_or(own_program());
}

// The word after `label` on the last line that starts with it. A login may print more.
std::string word_after(std::string_view label, const std::string& output) {
  std::string found;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(label)) std::istringstream(line.substr(label.size())) >> found;
  }
  return found;
}

Invocation question_for(const HostSettings& settings, const std::string& host) {
  const std::string question =
      fmt::format("sh -c {} && {} --version", shell_word(caller_script), remote_program(settings));
  return ssh_invocation(ssh_command(settings), host, question, own_environment());
}

void check_answer(const HostSettings& settings, const std::string& host, ChildProcess& login) {
  if (!login.has_ended()) {
    throw InputError(
        "--hosts: {0} did not answer in {1} s. See that it is up, and that `ssh {0} true` works; "
        "--start-timeout allows more time",
        host, settings.start_timeout_s);
  }
  if (login.exit_code() == ssh_failure) {
    throw InputError(
        "--hosts: cannot log in to {0} ({1}). `ssh {0} true` must work with no password or "
        "question; `ssh-copy-id {0}` sets that up",
        host, login.output_summary());
  }
  const std::string version = word_after("shardlm ", login.output());
  if (login.exit_code() != 0 || version.empty()) {
    const std::string output = login.output();
    const std::string_view lines(output.data(), output.find_last_not_of("\r\n") + 1);
    throw InputError(
        "--hosts: {} cannot run {} ({}). Install shardlm there, or say where it is with "
        "--install-path",
        host, install_path(settings), lines.substr(lines.rfind('\n') + 1));
  }
  if (version != program_version()) {
    throw InputError("--hosts: {} has shardlm {}, and this is {}. Install one version everywhere",
                     host, version, program_version());
  }
}

// Until all have ended, or the first in their order has failed.
void wait_for_logins(std::list<ChildProcess>& logins, const SignalQueue& signals,
                     std::chrono::milliseconds patience) {
  constexpr auto tick = 100ms;
  AwakeClock clock(tick);
  for (ChildProcess& login : logins) {
    while (!login.has_ended() && clock.now() < patience) {
      if (!has_event(signals.descriptor(), POLLIN, tick)) continue;
      const int signal = signals.take();
      if (signal == SIGTSTP) {
        suspend_self();
      } else if (signal != SIGCHLD && signal != SIGWINCH) {
        fail_for_signal(signal);
      }
    }
    if (login.exit_code() != 0) return;
  }
}

std::string own_address(const std::string& other_host, const ChildProcess& login) {
  const std::vector<std::string> own = own_addresses();
  // This holds for a name that only ssh's configuration knows, but not behind a jump host.
  std::string seen = word_after("caller ", login.output());
  if (std::ranges::count(own, seen) != 0) return seen;
  return address_towards(other_host).value_or(own.front());
}

}  // namespace

std::string ssh_command(const HostSettings& settings) {
  // Of two values for an option ssh takes the first, which is the user's.
  const auto seconds = [](double time) { return std::max(1, static_cast<int>(time)); };
  return fmt::format("{} -xT -oBatchMode=yes -oConnectTimeout={} -oServerAliveInterval={}",
                     settings.ssh, seconds(settings.start_timeout_s),
                     seconds(settings.host_timeout_s));
}

Invocation ssh_invocation(const std::string& ssh, const std::string& host,
                          const std::string& command, Environment environment) {
  std::istringstream words(ssh);
  std::vector<std::string> arguments(std::istream_iterator<std::string>(words), {});
  arguments.insert(arguments.end(), {host, command});
  return {std::move(arguments), std::move(environment)};
}

std::string remote_program(const HostSettings& settings) {
  const std::string path = install_path(settings);
  const std::string word =
      path.starts_with("~/") ? "~/" + shell_word(path.substr(2)) : shell_word(path);
  return fmt::format("sh -c {} {}", shell_word(run_script), word);
}

std::string check_hosts(const HostSettings& settings, const std::vector<HostShare>& hosts) {
  if (!is_this_machine(hosts.front().name)) {
    throw InputError(
        "--hosts: the first host must be this machine, where rank 0 has your terminal and files. "
        "Put {} or localhost first, or run the command on {}",
        own_host_name(), hosts.front().name);
  }
  std::optional<std::string> chosen;
  if (settings.interface) chosen = find_interface(*settings.interface).address;
  if (hosts.size() == 1) return loopback_address;
  if (!find_hydra_proxy()) {
    throw InputError(
        "--hosts needs MPICH's launcher, Hydra, which {0} is not. Start the job yourself: `{0} "
        "--host A,B shardlm ...`",
        find_mpiexec().string());
  }

  const SignalQueue signals;
  std::list<ChildProcess> logins;
  try {
    for (const HostShare& host : std::span(hosts).subspan(1)) {
      logins.emplace_back(question_for(settings, host.name));
    }
    wait_for_logins(logins, signals, settings.start_timeout());
    auto host = hosts.begin();
    for (ChildProcess& login : logins) {
      check_answer(settings, (++host)->name, login);
    }
  } catch (const std::system_error& error) {
    throw InputError("--hosts: {}. Install an ssh client, or name one with --ssh", error.what());
  } catch (...) {
    std::ranges::for_each(logins, &ChildProcess::end);
    throw;
  }
  return chosen ? *chosen : own_address(hosts[1].name, logins.front());
}

HostProbe::HostProbe(const HostSettings& settings, const std::string& host)
    : deadline_(std::chrono::steady_clock::now() + settings.start_timeout()),
      login_(question_for(settings, host)) {}

std::optional<bool> HostProbe::answer() {
  if (!login_.has_ended() && std::chrono::steady_clock::now() < deadline_) return std::nullopt;
  return login_.exit_code() == 0 && word_after("shardlm ", login_.output()) == program_version();
}

}  // namespace shardlm
