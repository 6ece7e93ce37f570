// Gathers the rules of a grammar, in llguidance's dialect of Lark.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace shardlm {

// Whether llguidance can compile a whole grammar.
using GrammarProbe = std::function<bool(const std::string& grammar)>;

// Any rule may use the terminals TEXT, for any text or none, and SPACES, for any white space or
// none. A lazy rule is a terminal that ends at its first match, and then beats all that are not.
class LarkRules {
 public:
  // With a probe, writers try each doubtful part alone before they use it.
  explicit LarkRules(GrammarProbe probe = {}) : probe_(std::move(probe)) {}

  std::string new_name();
  // `head` is a name, with any options. Throws InputError once the rules are too large.
  void define(std::string_view head, std::string_view body);

  // These return the new name.
  std::string add(std::string_view body);
  std::string add_lazy(std::string_view terminal);
  std::string add_terminal(std::string_view body);

  // Counts a schema that llguidance is to expand. Throws InputError, and counts nothing, if that
  // would be too much.
  void count_expansion(double size);

  bool probes() const { return probe_ != nullptr; }
  // For a terminal or a %json. True without a probe.
  bool compiles(std::string_view body) const;

  std::string text() const;

 private:
  GrammarProbe probe_;
  std::string rules_;
  int count_ = 0;
  double expanded_size_ = 0;
};

std::string lark_literal(std::string_view text);
std::string lark_choice(std::span<const std::string> alternatives);

}  // namespace shardlm
