// Which columns of a row are read, under which names, and which may not go unread.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "formats/json/json_file.h"

namespace shardlm {

// From --columns and --ignore-columns. Names are as column_name() gives them.
struct ColumnChoices {
  // From a file's name to ours.
  std::map<std::string, std::string, std::less<>> renamed;
  // Columns, and fields of messages.
  std::set<std::string, std::less<>> ignored;

  // Throws InputError unless `ours` is a column that is read, and both are new.
  void rename(std::string_view theirs, std::string_view ours);

  // Empty if it is ignored.
  std::string_view read_as(std::string_view name) const;
};

// Case and the spaces around a name make no difference.
std::string column_name(std::string_view spelled);

// Whether a column of this name bears on what its row teaches.
bool has_meaning(std::string_view name);

// The columns that have a meaning and a value, under our names. Throws InputError.
Json select_columns(const Json& object, const ColumnChoices& choices);

// Whether `known` says all that `value` does. Either may be a text or messages.
bool is_copy_of(const Json& value, const Json& known);

// Throws InputError if the row says something outside the columns that were `read`, the first of
// which names its kind. A copy of what those hold says nothing.
void refuse_unread_columns(const Json& row, std::span<const std::string_view> read);

}  // namespace shardlm
