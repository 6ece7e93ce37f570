// One object of a DeepSpeed file. It knows "auto", and which of its keys have been dealt with.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json/json_object.h"
#include "train/deepspeed/config.h"

namespace shardlm {

class DeepSpeedSection {
 public:
  using Keys = std::initializer_list<std::string_view>;

  // The whole file. Like DeepSpeed, it allows comments and trailing commas but no key twice.
  explicit DeepSpeedSection(const DeepSpeedFile& file);

  // Null counts as absent.
  bool has(std::string_view key) const;
  bool is_auto(std::string_view key) const;

  // An absent section is an empty one.
  DeepSpeedSection section(std::string_view key);
  std::string text(std::string_view key);

  // These give nothing for a key that is absent or "auto".
  std::optional<bool> boolean(std::string_view key);
  std::optional<double> real(std::string_view key, Limits<double> limits);
  std::optional<int64_t> integer(std::string_view key, Limits<double> limits);
  std::optional<std::vector<double>> reals(std::string_view key, Limits<double> limits);

  // Adds the full names of those that are there to `names`.
  void skip(Keys keys, std::vector<std::string>& names);
  // These may be there as long as they are off: false, 0, empty, or not "enabled".
  void require_off(Keys keys);
  // Refuses every key that no call above has asked for.
  void finish() const;

  // Throws InputError("FILE: KEY is VALUE, but REASON").
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

 private:
  DeepSpeedSection() = default;

  const Json* find(std::string_view key) const;
  // Null if it is absent or "auto".
  const Json* take(std::string_view key);

  // Shares ownership of the whole document.
  std::shared_ptr<const Json> object_;
  std::string file_;
  // "optimizer.params."
  std::string prefix_;
  std::set<std::string, std::less<>> taken_;
};

}  // namespace shardlm
