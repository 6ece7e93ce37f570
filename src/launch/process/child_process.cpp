#include "launch/process/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <csignal>
#include <filesystem>
#include <iterator>
#include <set>
#include <sstream>
#include <system_error>
#include <thread>

#include "launch/failure.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// In the form that exec() takes.
std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

[[noreturn]] void fail_to_run(const Invocation& invocation, int error) {
  throw std::system_error(error, std::generic_category(), "cannot run " + invocation.command[0]);
}

// Those that a child would inherit.
std::set<int> inheritable_descriptors() {
  std::set<int> numbers;
  std::error_code unknown;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", unknown)) {
    const int number = std::stoi(entry.path().filename());
    if (fcntl(number, F_GETFD) == 0) numbers.insert(number);
  }
  return numbers;
}

// The ranks may be told to read these, as in --input <(...).
const std::set<int> users_descriptors = inheritable_descriptors();

// Asio's sockets are not closed on exec, and a child that had one would keep a client's connection
// open. Another thread may be accepting more, which take the next numbers.
void close_own_descriptors(posix_spawn_file_actions_t& files) {
  constexpr int margin = 1024;
  const std::set<int> open = inheritable_descriptors();
  const int end = (open.empty() ? 0 : *open.rbegin()) + margin;
  for (int number = STDERR_FILENO + 1; number < end; ++number) {
    if (!users_descriptors.contains(number)) posix_spawn_file_actions_addclose(&files, number);
  }
}

pid_t spawn(const Invocation& invocation, std::string_view input, int output) {
  const Descriptor input_file = memory_file(input);
  lseek(input_file.number(), 0, SEEK_SET);
  const std::vector<std::string> variables = assignments_of(invocation.environment);

  posix_spawn_file_actions_t files{};
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input_file.number(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  close_own_descriptors(files);

  sigset_t none{};
  sigemptyset(&none);
  posix_spawnattr_t attributes{};
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);

  pid_t process = 0;
  const int error =
      posix_spawnp(&process, invocation.command[0].c_str(), &files, &attributes,
                   pointers_to(invocation.command).data(), pointers_to(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) fail_to_run(invocation, error);
  return process;
}

}  // namespace

std::vector<std::string> assignments_of(const Environment& environment) {
  std::vector<std::string> assignments;
  for (const auto& [name, value] : environment) {
    assignments.push_back(fmt::format("{}={}", name, value));
  }
  return assignments;
}

Environment environment_of(const std::vector<std::string>& assignments) {
  Environment environment;
  for (const std::string& text : assignments) {
    const size_t sign = text.find('=');
    if (sign != std::string::npos) environment.emplace(text.substr(0, sign), text.substr(sign + 1));
  }
  return environment;
}

Environment own_environment() {
  return environment_of({environ, std::ranges::find(environ, std::unreachable_sentinel, nullptr)});
}

void become(const Invocation& invocation) {
  const std::vector<std::string> variables = assignments_of(invocation.environment);
  execvpe(invocation.command[0].c_str(), pointers_to(invocation.command).data(),
          pointers_to(variables).data());
  fail_to_run(invocation, errno);
}

ChildProcess::ChildProcess(const Invocation& invocation, std::string_view input)
    : process_(spawn(invocation, input, output_.number())) {}

ChildProcess::~ChildProcess() {
  wait_for_end(2s);
  end();
}

std::optional<int> ChildProcess::exit_code() {
  int status = 0;
  if (!exit_code_ && waitpid(process_, &status, WNOHANG) != 0) {
    exit_code_ = WIFSIGNALED(status) ? exit_code_of_signal(WTERMSIG(status)) : WEXITSTATUS(status);
  }
  return exit_code_;
}

void ChildProcess::wait_for_end(std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!has_ended() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

void ChildProcess::end() {
  if (has_ended()) return;
  kill(-process_, SIGKILL);
  wait_for_end(2s);
}

std::string ChildProcess::output_summary() const {
  constexpr size_t longest = 600;
  std::istringstream words(output());
  std::string summary;
  for (std::string word; summary.size() < longest && words >> word;) {
    const bool is_decoration = word.find_first_not_of("=-*@") == std::string::npos;
    if (!is_decoration) summary += (summary.empty() ? "" : " ") + word;
  }
  return summary;
}

}  // namespace shardlm
