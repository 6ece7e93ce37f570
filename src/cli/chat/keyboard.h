// Reads a held terminal on a thread of its own. So what is typed during a reply is kept, and Ctrl-C
// reaches rank 0 as a key, whoever started that rank and whatever else shares its terminal.
#pragma once

#include <termios.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "base/descriptor.h"

namespace shardlm {

struct Keystroke {
  enum class Kind : uint8_t { byte, paste, interrupt, end };

  Kind kind = Kind::end;
  // Of a paste: valid UTF-8, whose lines end with "\n".
  std::string text;
};

// An interrupt that nobody takes in a second makes the next one a signal, which ends the job.
class Keyboard {
 public:
  // The terminal sends `interrupt_key` as a byte by now.
  explicit Keyboard(cc_t interrupt_key);
  Keyboard(const Keyboard&) = delete;
  Keyboard& operator=(const Keyboard&) = delete;
  ~Keyboard();

  // Waits for the next.
  Keystroke take();

  bool has_interrupt() const;
  // The other keys keep waiting.
  void take_interrupts();

 private:
  using Clock = std::chrono::steady_clock;

  void listen();
  std::chrono::milliseconds patience();
  void add(std::string_view bytes);
  void add_typed(char byte);
  void end_paste();
  void forget_interrupt();

  const cc_t interrupt_key_;
  // Of the thread alone.
  std::string marker_start_;
  std::optional<std::string> paste_;
  char last_typed_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable has_keys_;
  std::deque<Keystroke> keys_;
  // Of the oldest that waits.
  std::optional<Clock::time_point> interrupt_time_;
  bool is_interrupt_signal_ = false;

  Descriptor dismissal_;
  std::jthread listener_;
};

}  // namespace shardlm
