#include "api/boundary.h"

#include <new>

#include "comm/exchange.h"

namespace shardlm::v1 {

bool is_shared_error(const Communicator* ranks) {
  try {
    throw;
  } catch (const AgreedInputError&) {
    return true;
  } catch (const AgreedFailure&) {
    return true;
  } catch (const shardlm::InputError&) {
    return ranks == nullptr || ranks->size() == 1;
  } catch (...) {
    return false;
  }
}

std::exception_ptr public_error(const Communicator* ranks) {
  try {
    throw;
  } catch (const shardlm::InputError& error) {
    if (is_shared_error(ranks)) return std::make_exception_ptr(InputError(error.what()));
    return std::make_exception_ptr(Error(error.what()));
  } catch (const std::bad_alloc&) {
    return std::make_exception_ptr(Error("out of memory"));
  } catch (const std::exception& error) {
    return std::make_exception_ptr(Error(error.what()));
  }
}

void call_back(std::string_view name, const std::function<void()>& callback) {
  try {
    callback();
  } catch (const std::exception& error) {
    throw AgreedFailure(fmt::format("{} threw: {}", name, error.what()));
  } catch (...) {
    throw AgreedFailure(fmt::format("{} threw", name));
  }
}

void check_range(std::string_view name, double value, double least, double most) {
  if (value >= least && value <= most) return;
  throw shardlm::InputError("{} must be from {} to {}, not {}", name, least, most, value);
}

}  // namespace shardlm::v1
