// Damages inputs. Most changes swap whole numbers, strings and bracketed values, so that they get
// past the syntax and reach the checks behind it.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <string_view>

namespace shardlm {

class Mutator {
 public:
  explicit Mutator(uint64_t seed) : random_(seed) {}

  // One of the inputs with a few changes, which may borrow from the others.
  std::string next(std::span<const std::string> inputs);

 private:
  size_t below(size_t bound) { return random_() % bound; }
  std::string_view any_bytes(std::string_view text);
  std::string_view any_value(std::string_view text);
  void change(std::string& text, std::string_view donor);

  std::mt19937_64 random_;
};

}  // namespace shardlm
