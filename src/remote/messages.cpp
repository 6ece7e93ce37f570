// A struct travels as a CBOR array of all its fields, so a new field cannot be forgotten.
#include "remote/messages.h"

#include <algorithm>
#include <boost/pfr/core.hpp>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "base/error.h"

namespace shardlm::remote {
namespace {

using Packed = nlohmann::json;

// They are views, which must point at the receiver's own constants.
constexpr std::array known_thoughts{ThoughtMarkers{}, mistrals_thought, gemmas_thought};

template <class Value, template <class...> class Template>
constexpr bool is_a = false;
template <template <class...> class Template, class... Arguments>
constexpr bool is_a<Template<Arguments...>, Template> = true;

template <class Value>
constexpr bool stays_behind = std::is_same_v<Value, std::optional<Tokenizer>> ||
                              std::is_same_v<Value, std::shared_ptr<const GrammarMatcher>>;

template <class Value>
Packed pack(const Value& value) {
  if constexpr (stays_behind<Value>) {
    return {};
  } else if constexpr (std::is_same_v<Value, ThoughtMarkers>) {
    const auto known = std::ranges::find(known_thoughts, value.begin, &ThoughtMarkers::begin);
    invariant(known != known_thoughts.end(), "every kind of thought can travel");
    return known - known_thoughts.begin();
  } else if constexpr (is_a<Value, std::optional> || is_a<Value, std::shared_ptr>) {
    return value ? pack(*value) : Packed();
  } else if constexpr (is_a<Value, std::vector>) {
    Packed items = Packed::array();
    for (const auto& item : value) {
      items.push_back(pack(item));
    }
    return items;
  } else if constexpr (std::is_aggregate_v<Value>) {
    Packed fields = Packed::array();
    boost::pfr::for_each_field(value, [&](const auto& field) { fields.push_back(pack(field)); });
    return fields;
  } else {
    return value;
  }
}

template <class Value>
Value unpack(const Packed& packed) {
  Value value{};
  if constexpr (stays_behind<Value>) {
    invariant(packed.is_null(), "it was not sent");
  } else if constexpr (std::is_same_v<Value, ThoughtMarkers>) {
    value = known_thoughts.at(packed.get<size_t>());
  } else if constexpr (is_a<Value, std::optional>) {
    if (!packed.is_null()) value = unpack<typename Value::value_type>(packed);
  } else if constexpr (is_a<Value, std::shared_ptr>) {
    using Target = std::remove_const_t<typename Value::element_type>;
    if (!packed.is_null()) value = std::make_shared<Target>(unpack<Target>(packed));
  } else if constexpr (is_a<Value, std::vector>) {
    for (const Packed& item : packed) {
      value.push_back(unpack<typename Value::value_type>(item));
    }
  } else if constexpr (std::is_aggregate_v<Value>) {
    boost::pfr::for_each_field(value, [&]<class Field>(Field& field, size_t index) {
      field = unpack<Field>(packed.at(index));
    });
  } else {
    packed.get_to(value);
  }
  return value;
}

}  // namespace

template <class Message>
std::string encode(const Message& message) {
  std::string bytes;
  Packed::to_cbor(pack(message), bytes);
  return bytes;
}

template <class Message>
Message decode(std::string_view bytes) {
  return unpack<Message>(Packed::from_cbor(bytes));
}

template std::string encode(const Orders&);
template std::string encode(const Report&);
template std::string encode(const ReplyForm&);
template std::string encode(const KvDemand&);
template Orders decode(std::string_view);
template Report decode(std::string_view);
template KvDemand decode(std::string_view);

}  // namespace shardlm::remote
