// Builds a response's output items from a reply's events, and tells of each change as it is made.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "serve/chat/reply.h"
#include "serve/responses/request.h"

namespace shardlm::serve::responses {

class OutputBuilder {
 public:
  // Gets an event's type, and its other fields.
  using Send = std::function<void(std::string_view type, const Json& fields)>;

  OutputBuilder(std::string response_id, OutputForm form)
      : response_id_(std::move(response_id)), form_(std::move(form)) {}

  void add(const chat::Event& event, const Send& send);
  // `status` is the last item's.
  void finish(std::string_view status, const Send& send);

  // Those that have ended.
  const Json& items() const { return items_; }

 private:
  struct ItemForm;

  const ItemForm& form_for(const chat::Event& event) const;
  void add_text(const chat::Event& event, const Send& send);
  void add_held(const Send& send);
  // Ends the item under way, if there is one, and opens the next.
  void open(const chat::Event& event, const Send& send);
  void close(std::string_view status, const Send& send);
  void send_delta(const std::string& text, const Send& send) const;
  Json part() const;
  // `fields`, after those that say which item and part an event is about.
  Json placed(const Json& fields) const;

  std::string response_id_;
  OutputForm form_;
  Json items_ = Json::array();

  // These are of the item under way. The first is null if there is none.
  const ItemForm* open_ = nullptr;
  Json item_;
  std::string text_;
  // Text that follows a call waits, as that call's arguments may still be to come.
  std::vector<chat::Event> held_;
};

}  // namespace shardlm::serve::responses
