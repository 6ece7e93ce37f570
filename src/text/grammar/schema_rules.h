// Writes a JSON schema as rules of a grammar.
//
// llguidance's own %json takes properties only in the schema's order, so it would silently drop one
// that a model writes late, and it refuses a whole schema for one part. These rules take
// properties in any order, and leave to %json only the parts that are not plain.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json/json_file.h"
#include "text/grammar/lark_rules.h"
#include "text/grammar/schema_cleanup.h"

namespace shardlm {

enum class Notation : uint8_t {
  json,
  loose_json,  // strings may have raw line ends and unknown escapes, which a call's reader repairs
  gemma,       // Gemma 4's keys and strings. What is left to %json stays JSON
};

// An object's properties, as a rule with a parameter follows them: by a bit for each one written.
struct Members {
  struct Member {
    std::string name;
    const Json* schema = nullptr;
  };

  static constexpr size_t bits = 64;

  // The required ones first. Those past the last bit may come more than once.
  std::vector<Member> named;
  size_t required = 0;
  // The schema of other properties, if there may be any.
  const Json* others = nullptr;
  // The names that others may not have.
  std::vector<std::string> taken;

  // None if the schema is malformed, or requires more properties than there are bits.
  static std::optional<Members> of(const Json& schema);

  // Conditions on the parameter.
  std::string has_required() const;
  std::string has_all() const;
  // Ends an alternative for this member, which goes on to the rule `next`.
  static std::string step(size_t index, const std::string& next);
};

// What the rules of any SchemaRules use. WS is white space within JSON.
void define_json_terminals(LarkRules& rules);

class SchemaRules {
 public:
  SchemaRules(LarkRules& rules, Json root, Strictness strictness, Notation notation);

  const Json& root() const { return root_; }
  Strictness strictness() const { return strictness_; }

  // The name of the rule for a part of root().
  std::string rule_for(const Json& schema);
  // The same, with all of it left to %json.
  std::string delegate(const Json& schema);
  // The rule for what follows the opening brace of root(). If that is no plain object, a strict
  // schema has none, and of another only the properties are enforced.
  std::optional<std::string> rule_after_brace();

 private:
  std::string value(const Json& schema);
  std::optional<std::string> plain_value(const Json& schema);
  std::optional<std::string> gemma_constants(const Json& schema);
  std::optional<std::string> any_of(const Json& options);
  std::optional<std::string> typed(const Json& type, const Json& schema);
  std::string text(const Json& schema);
  std::optional<std::string> list(const Json& schema);
  // `opening` is the brace, or nothing.
  std::optional<std::string> object(const Json& schema, std::string_view opening);
  std::optional<std::string> counted_map(const Json& schema, const Members& members,
                                         std::string_view opening);
  std::string any_string() const;
  std::string other_key(const Json& schema, const Members& members);
  std::string referred(const Json& target);
  void write_referred();
  std::string json_body(const Json& schema);
  std::vector<Json> stand_ins(const Json& schema) const;

  LarkRules& rules_;
  Json root_;
  Strictness strictness_;
  Notation notation_;
  // The rules of what $refs lead to. They are written later, as a chain of them may be long.
  std::map<const Json*, std::string> targets_;
  std::vector<const Json*> unwritten_;
  std::map<std::string, std::string> delegated_;
};

}  // namespace shardlm
