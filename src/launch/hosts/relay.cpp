#include "launch/hosts/relay.h"

#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <span>
#include <thread>

#include "base/error.h"
#include "base/shell_word.h"
#include "launch/failure.h"
#include "launch/hosts/ssh.h"
#include "launch/process/mpi_memory.h"
#include "launch/process/mpiexec.h"
#include "launch/watch/sockets.h"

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

Environment read_environment(std::istream& stream) {
  return environment_of(split_fields({std::istreambuf_iterator<char>(stream), {}}));
}

Environment travelling_part(const Environment& plan, const std::string& host) {
  Environment part{{supervisor_variable, plan.at(ticket_variable)},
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

Invocation proxy_invocation(std::span<const std::string> arguments, Environment environment) {
  const std::optional<fs::path> path = find_hydra_proxy();
  if (!path) throw InputError("MPICH's launcher is missing. Install it, as on the first host");
  Invocation proxy{{*path}, std::move(environment)};
  proxy.command.insert(proxy.command.end(), arguments.begin(), arguments.end());
  proxy.environment[program_variable] = own_program();
  return proxy;
}

// Returns false if the job ended first. The child then has a moment to end by itself.
bool wait_during_job(ChildProcess& child, const Channel& channel) {
  while (!child.has_ended() && channel.is_intact()) {
    std::this_thread::sleep_for(50ms);
  }
  return channel.is_intact();
}

// Hydra calls it as it would ssh: with -x, our flag, the host, the proxy's path and its arguments.
int run_relay(const std::string& host, std::span<const std::string> proxy_arguments) {
  const char* plan_path = std::getenv(plan_variable);
  std::ifstream plan_file(plan_path != nullptr ? plan_path : "");
  Environment plan = read_environment(plan_file);
  plan_file.close();
  if (!plan.contains(ticket_variable)) throw std::runtime_error("the job has ended");
  if (host == plan.at(first_host_variable)) become(proxy_invocation(proxy_arguments, plan));

  std::string command = fmt::format("{} {}", plan.at(remote_variable), agent_flag);
  for (const std::string& argument : proxy_arguments) {
    command += ' ' + shell_word(argument);
  }

  const Channel channel =
      connect_tcp(plan.at(ticket_variable), host, relay_process, timeout_in(plan));
  ChildProcess login(ssh_invocation(plan.at(ssh_variable), host, command, plan),
                     join_fields(assignments_of(travelling_part(plan, host))));
  if (!wait_during_job(login, channel) || login.exit_code() == 0) return 0;
  channel.send({Message::Kind::failed, exit_failure,
                fmt::format("lost {}: {}", host, login.output_summary())});
  // When we fail, Hydra kills every rank. Those still starting must first remove their memory.
  std::this_thread::sleep_for(2s);
  return exit_failure;
}

int run_agent(std::span<const std::string> proxy_arguments) {
  Environment environment = read_environment(std::cin);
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

  const Channel channel =
      connect_tcp(environment.at(supervisor_variable), host, relay_process, timeout);
  break_when_cut_off(channel, timeout);
  const MpiMemorySweep sweep;
  ChildProcess proxy(proxy_invocation(proxy_arguments, environment));
  if (!wait_during_job(proxy, channel) || proxy.exit_code() == 0) return 0;
  throw std::runtime_error("Hydra's proxy ended: " + proxy.output_summary());
}

}  // namespace

Descriptor relay_plan(const HostSettings& settings, const std::string& local_address,
                      const std::string& ticket) {
  Environment plan = own_environment();
  plan.emplace("UCX_LOG_FILE", "stderr");
  plan[supervisor_variable] = local_address;
  plan[first_host_variable] = settings.listed.front().name;
  plan[ssh_variable] = ssh_command(settings);
  plan[remote_variable] = remote_program(settings);
  plan[ticket_variable] = ticket;
  plan[timeout_variable] = std::to_string(settings.host_timeout().count());
  plan[folder_variable] = fs::current_path();
  return memory_file(join_fields(assignments_of(plan)));
}

Invocation relayed_job(const JobRequest& request, const std::vector<HostShare>& hosts,
                       const std::string& own_address, const Descriptor& plan) {
  // Hydra sends its whole environment to every host, in the clear, even with -genvnone.
  Invocation job{
      .environment = {{plan_variable, fmt::format("/proc/{}/fd/{}", getpid(), plan.number())},
                      {"HYDRA_LAUNCHER_EXTRA_ARGS", relay_flag},
                      {"HYDRA_LAUNCHER_AUTOFORK", "0"}}};
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "UCX_MEM_EVENTS"}) {
    if (const char* value = std::getenv(name)) job.environment[name] = value;
  }
  std::string host_list;
  for (const HostShare& host : hosts) {
    host_list += fmt::format("{}{}:{}", host_list.empty() ? "" : ",", host.name, host.ranks);
  }
  // clang-format off
  job.command = {
      find_mpiexec(), "-genvnone", "-disable-auto-cleanup",
      "-launcher", "ssh", "-launcher-exec", own_program(),
      "-localhost", own_address,
      "-hosts", host_list,
      "-wdir", ".",
      "-n", std::to_string(request.ranks),
      "/bin/sh", "-c", fmt::format(R"(exec "${}" "$0")", program_variable),
      request.arguments.front()};
  // clang-format on
  return job;
}

std::optional<int> run_if_relay(const std::vector<std::string>& arguments) {
  const std::span<const std::string> all = arguments;
  if (all.size() > 4 && all[0] == "-x" && all[1] == relay_flag) {
    return run_relay(all[2], all.subspan(4));
  }
  if (all.size() > 1 && all[0] == agent_flag) return run_agent(all.subspan(1));
  return std::nullopt;
}

}  // namespace shardlm
