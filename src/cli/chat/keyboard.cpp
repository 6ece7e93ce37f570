#include "cli/chat/keyboard.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "launch/output.h"
#include "launch/terminal.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

constexpr std::string_view paste_begin = "\x1b[200~";
constexpr std::string_view paste_end = "\x1b[201~";
// A key that is pressed twice in haste should not lose the conversation.
constexpr std::chrono::milliseconds longest_wait_for_stop{1000};

// Terminals send a line's end as CR, and some leave the LF of a CRLF after it.
std::string pasted_text(std::string_view bytes) {
  std::string text;
  char previous = 0;
  for (const char byte : bytes) {
    const bool is_dropped = byte == '\0' || (std::exchange(previous, byte) == '\r' && byte == '\n');
    if (!is_dropped) text += byte == '\r' ? '\n' : byte;
  }
  return take_whole_characters(text);
}

}  // namespace

Keyboard::Keyboard(cc_t interrupt_key)
    : interrupt_key_(interrupt_key),
      dismissal_(check_system(eventfd(0, EFD_CLOEXEC), "listen to the terminal")),
      listener_([this] { listen(); }) {}

Keyboard::~Keyboard() {
  eventfd_write(dismissal_.number(), 1);
}

Keystroke Keyboard::take() {
  std::unique_lock lock(mutex_);
  has_keys_.wait(lock, [&] { return !keys_.empty(); });
  if (keys_.front().kind == Keystroke::Kind::end) return {};
  Keystroke key = std::move(keys_.front());
  keys_.pop_front();
  if (key.kind == Keystroke::Kind::interrupt &&
      std::ranges::count(keys_, key.kind, &Keystroke::kind) == 0) {
    forget_interrupt();
  }
  return key;
}

bool Keyboard::has_interrupt() const {
  const std::scoped_lock lock(mutex_);
  return interrupt_time_.has_value();
}

void Keyboard::take_interrupts() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(keys_, [](const Keystroke& key) { return key.kind == Keystroke::Kind::interrupt; });
  forget_interrupt();
}

void Keyboard::forget_interrupt() {
  interrupt_time_.reset();
  if (std::exchange(is_interrupt_signal_, false)) exchange_interrupt_key(_POSIX_VDISABLE);
}

void Keyboard::listen() {
  std::array<pollfd, 2> sources{
      {{.fd = STDIN_FILENO, .events = POLLIN}, {.fd = dismissal_.number(), .events = POLLIN}}};
  std::array<char, 4096> block{};
  while (true) {
    if (poll(sources.data(), sources.size(), static_cast<int>(patience().count())) <= 0) continue;
    if (sources[1].revents != 0) return;
    const ssize_t size = read(STDIN_FILENO, block.data(), block.size());
    if (size < 0 && (errno == EINTR || errno == EAGAIN)) continue;
    const std::scoped_lock lock(mutex_);
    has_keys_.notify_one();
    if (size <= 0) return keys_.push_back({});
    add({block.data(), static_cast<size_t>(size)});
  }
}

// Negative for no limit.
std::chrono::milliseconds Keyboard::patience() {
  constexpr std::chrono::milliseconds unlimited{-1};
  const std::scoped_lock lock(mutex_);
  if (!interrupt_time_ || is_interrupt_signal_) return unlimited;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(
      *interrupt_time_ + longest_wait_for_stop - Clock::now());
  if (left.count() > 0) return left;
  is_interrupt_signal_ = true;
  exchange_interrupt_key(interrupt_key_);
  print_notice("\nStopping after this step. Ctrl-C again leaves, and loses what is not saved\n");
  return unlimited;
}

void Keyboard::add(std::string_view bytes) {
  // Alone it was typed, and is the way out of a paste whose end never came.
  if (paste_ && bytes.size() == 1 && static_cast<cc_t>(bytes[0]) == interrupt_key_) end_paste();
  for (const char byte : bytes) {
    if (paste_) {
      *paste_ += byte;
      if (!paste_->ends_with(paste_end)) continue;
      paste_->resize(paste_->size() - paste_end.size());
      end_paste();
      continue;
    }
    marker_start_ += byte;
    for (; !paste_begin.starts_with(marker_start_); marker_start_.erase(0, 1)) {
      add_typed(marker_start_.front());
    }
    if (marker_start_ == paste_begin) {
      marker_start_.clear();
      paste_.emplace();
    }
  }
}

void Keyboard::add_typed(char byte) {
  if (std::exchange(last_typed_, byte) == '\r' && byte == '\n') return;
  if (interrupt_key_ == _POSIX_VDISABLE || static_cast<cc_t>(byte) != interrupt_key_) {
    return keys_.push_back({Keystroke::Kind::byte, {byte}});
  }
  keys_.push_back({Keystroke::Kind::interrupt});
  if (!interrupt_time_) interrupt_time_ = Clock::now();
}

void Keyboard::end_paste() {
  keys_.push_back({Keystroke::Kind::paste, pasted_text(*paste_)});
  paste_.reset();
  last_typed_ = 0;
}

}  // namespace shardlm
