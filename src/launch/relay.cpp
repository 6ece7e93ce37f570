#include "launch/relay.h"

#include <unistd.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <span>
#include <sstream>
#include <thread>

#include "base/error.h"
#include "base/shell_word.h"
#include "launch/failure.h"
#include "launch/gate.h"
#include "launch/mpi_launcher.h"
#include "launch/ssh.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* relay_flag = "--as-relay";
constexpr const char* agent_flag = "--as-agent";
// Each host's path of this program.
constexpr const char* program_variable = "SHARDLM_JOB_PROGRAM";
// The rest tell relays and agents of the job.
constexpr const char* plan_variable = "SHARDLM_JOB_PLAN";
constexpr const char* first_host_variable = "SHARDLM_JOB_FIRST_HOST";
constexpr const char* ssh_variable = "SHARDLM_JOB_SSH";
constexpr const char* remote_variable = "SHARDLM_JOB_REMOTE_PROGRAM";
constexpr const char* ticket_variable = "SHARDLM_JOB_TICKET";
constexpr const char* timeout_variable = "SHARDLM_JOB_TIMEOUT_MS";
constexpr const char* folder_variable = "SHARDLM_JOB_FOLDER";

constexpr auto travelling_prefixes = std::to_array<std::string_view>(
    {"HF_", "HUGGING_FACE_HUB_", "HUGGINGFACE_HUB_", "UCX_", "FI_", "MPIR_CVAR_", "NCCL_"});
// A host takes these only if it has that path.
constexpr auto path_variables = std::to_array<const char*>(
    {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN_PATH"});

std::string pack(const Environment& environment) {
  std::vector<std::string> fields;
  for (const auto& [name, value] : environment) {
    fields.insert(fields.end(), {name, value});
  }
  return join_fields(fields);
}

Environment unpack(std::istream& stream) {
  const std::vector<std::string> fields =
      split_fields(std::string(std::istreambuf_iterator<char>(stream), {}));
  Environment environment;
  for (size_t index = 0; index + 1 < fields.size(); index += 2) {
    environment[fields[index]] = fields[index + 1];
  }
  return environment;
}

Environment travelling_part(const Environment& plan, const std::string& host) {
  Environment part{{lifeline_variable, plan.at(ticket_variable)},
                   {host_variable, host},
                   {timeout_variable, plan.at(timeout_variable)},
                   {folder_variable, plan.at(folder_variable)}};
  for (const auto& variable : plan) {
    const auto names_it = [&](std::string_view prefix) {
      return variable.first.starts_with(prefix);
    };
    if (std::ranges::any_of(travelling_prefixes, names_it)) part.insert(variable);
  }
  return part;
}

std::chrono::milliseconds timeout_in(const Environment& plan) {
  return std::chrono::milliseconds(std::stoll(plan.at(timeout_variable)));
}

fs::path own_proxy() {
  const std::optional<fs::path> proxy = find_hydra_proxy();
  if (proxy) return *proxy;
  throw InputError("MPICH's launcher is missing. Install it, as on the first host");
}

Invocation proxy_invocation(std::span<const std::string> arguments, Environment environment) {
  Invocation proxy{{own_proxy()}, std::move(environment)};
  proxy.command.insert(proxy.command.end(), arguments.begin(), arguments.end());
  proxy.environment[program_variable] = own_program();
  return proxy;
}

// Returns false if the job ended first. The child then has a moment to end by itself.
bool wait_during_job(ChildProcess& child, const Line& line) {
  while (!child.has_ended() && line.is_intact()) {
    std::this_thread::sleep_for(50ms);
  }
  return line.is_intact();
}

// Hydra calls it as it would ssh: with -x, our flag, the host, the proxy's path and its arguments.
int run_relay(const std::string& host, std::span<const std::string> proxy_arguments) {
  const char* plan_path = std::getenv(plan_variable);
  std::ifstream plan_file(plan_path != nullptr ? plan_path : "");
  Environment plan = unpack(plan_file);
  plan_file.close();
  if (!plan.contains(ticket_variable)) throw std::runtime_error("the job has ended");
  if (host == plan.at(first_host_variable)) become(proxy_invocation(proxy_arguments, plan));

  Invocation ssh{.environment = plan};
  std::istringstream words(plan.at(ssh_variable));
  ssh.command.assign(std::istream_iterator<std::string>(words), {});
  std::string command = fmt::format("{} {}", plan.at(remote_variable), agent_flag);
  for (const std::string& argument : proxy_arguments) {
    command += ' ' + shell_word(argument);
  }
  ssh.command.insert(ssh.command.end(), {host, command});

  const Line line = call_gate(plan.at(ticket_variable), host, agent_number, timeout_in(plan));
  ChildProcess login(ssh, pack(travelling_part(plan, host)));
  if (!wait_during_job(login, line) || login.exit_code() == 0) return 0;
  line.send({Message::Kind::failed, exit_failure,
             fmt::format("lost {}: {}", host, login.output_summary())});
  // When we fail, Hydra kills every rank. Those still starting must first remove their memory.
  std::this_thread::sleep_for(2s);
  return exit_failure;
}

int run_agent(std::span<const std::string> proxy_arguments) {
  Environment environment = unpack(std::cin);
  if (!environment.contains(host_variable)) {
    throw InputError("--ssh must pass its standard input on to the other host");
  }
  const std::string host = environment.at(host_variable);
  const std::chrono::milliseconds timeout = timeout_in(environment);
  // Without that folder, relative paths start from the user's home.
  std::error_code missing;
  fs::current_path(environment.at(folder_variable), missing);
  for (const char* name : path_variables) {
    if (!fs::exists(environment[name], missing)) environment.erase(name);
  }
  environment.merge(own_environment());

  const Line line = call_gate(environment.at(lifeline_variable), host, agent_number, timeout);
  break_when_cut_off(line, timeout);
  ChildProcess proxy(proxy_invocation(proxy_arguments, environment));
  if (!wait_during_job(proxy, line) || proxy.exit_code() == 0) return 0;
  throw std::runtime_error("Hydra's proxy ended: " + proxy.output_summary());
}

}  // namespace

RelayedJob::RelayedJob(const JobPlan& request, const std::string& lifeline_address,
                       const std::string& ticket) {
  Environment plan = own_environment();
  plan.emplace("UCX_LOG_FILE", "stderr");
  plan[lifeline_variable] = lifeline_address;
  plan[first_host_variable] = request.hosts.front().name;
  plan[ssh_variable] = fmt::to_string(fmt::join(ssh_command(request.flags), " "));
  plan[remote_variable] = remote_program(request.flags);
  plan[ticket_variable] = ticket;
  plan[timeout_variable] = std::to_string(request.flags.host_timeout().count());
  plan[folder_variable] = fs::current_path();
  plan_ = memory_file(pack(plan));

  // Hydra sends its whole environment to every host, in the clear, even with -genvnone.
  mpiexec_.environment = {{plan_variable, fmt::format("/proc/{}/fd/{}", getpid(), plan_.number())},
                          {"HYDRA_LAUNCHER_EXTRA_ARGS", relay_flag},
                          {"HYDRA_LAUNCHER_AUTOFORK", "0"}};
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "UCX_MEM_EVENTS"}) {
    if (plan.contains(name)) mpiexec_.environment[name] = plan[name];
  }
  std::vector<std::string> hosts;
  hosts.reserve(request.hosts.size());
  for (const HostShare& host : request.hosts) {
    hosts.push_back(fmt::format("{}:{}", host.name, host.ranks));
  }
  // clang-format off
  mpiexec_.command = {
      find_mpiexec(), "-genvnone", "-disable-auto-cleanup",
      "-launcher", "ssh", "-launcher-exec", own_program(),
      "-localhost", request.own_address,
      "-hosts", fmt::to_string(fmt::join(hosts, ",")),
      "-wdir", ".",
      "-n", std::to_string(request.orders.ranks),
      "/bin/sh", "-c", fmt::format(R"(exec "${}" "$0")", program_variable),
      request.orders.arguments.front()};
  // clang-format on
}

std::optional<int> play_relay_part(const std::vector<std::string>& arguments) {
  const std::span<const std::string> all = arguments;
  if (all.size() > 4 && all[0] == "-x" && all[1] == relay_flag) {
    return run_relay(all[2], all.subspan(4));
  }
  if (all.size() > 1 && all[0] == agent_flag) return run_agent(all.subspan(1));
  return std::nullopt;
}

}  // namespace shardlm
