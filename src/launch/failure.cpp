#include "launch/failure.h"

#include <fmt/format.h>
#include <csignal>
#include <new>
#include <string_view>

#include "base/error.h"
#include "comm/exchange.h"
#include "launch/output.h"

namespace shardlm {

std::string rank_name(std::optional<int> rank, std::string_view host) {
  return fmt::format("{}{}{}", rank ? fmt::format("rank {}", *rank) : "a rank",
                     host.empty() ? "" : " on ", host);
}

Failure current_failure(std::optional<int> rank, std::string_view host) {
  std::string where = rank ? rank_name(rank, host) : std::string(host);
  if (!where.empty()) where += ": ";
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const OutputClosed&) {
    return {exit_code_of_signal(SIGPIPE), ""};
  } catch (const AgreedInputError& error) {
    return {exit_bad_input, error.what()};
  } catch (const InputError& error) {
    return {exit_bad_input, (host.empty() ? "" : where) + error.what()};
  } catch (const AgreedFailure& error) {
    return {exit_failure, error.what()};
  } catch (const RankTimeout& error) {
    return {exit_failure, fmt::format("{}{}. If the job is only slow, raise --rank-timeout", where,
                                      error.what())};
  } catch (const std::bad_alloc&) {
    return {exit_failure, where + "out of memory"};
  } catch (const std::exception& error) {
    return {exit_failure, where + error.what()};
  } catch (...) {
    return {exit_failure, where + "an error of unknown type"};
  }
}

std::string log_line(std::string_view source, std::string_view text) {
  std::string line = fmt::format("{}: ", source);
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '\n') {
      line += "\\n";
    } else if (code < ' ' || code == 0x7F) {
      line += fmt::format("\\x{:02x}", code);
    } else {
      line += letter;
    }
  }
  return line + '\n';
}

std::string error_line(const Failure& failure) {
  std::string_view message = failure.what();
  message = message.substr(0, message.find_last_not_of(" \r\n") + 1);
  return message.empty() ? "" : log_line("shardlm", message);
}

int report(const Failure& failure) {
  print_notice(error_line(failure));
  return failure.exit_code();
}

}  // namespace shardlm
