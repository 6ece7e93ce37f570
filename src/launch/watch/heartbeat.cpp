#include "launch/watch/heartbeat.h"

#include <unistd.h>

#include <csignal>

#include "launch/watch/waiting.h"

namespace shardlm {
namespace {

void obey(const Message& message, const Channel& channel,
          const std::function<void(const Failure&)>& on_ending,
          const std::function<void(bool)>& on_regroup) {
  using enum Message::Kind;
  if (message.kind == suspend) raise(SIGSTOP);
  if (message.kind == terminate) kill(getpid(), SIGTERM);
  if (message.kind == regroup) on_regroup(message.number != 0);
  if (message.kind == ending) on_ending({message.number, message.text});
  if (message.kind == resume || message.kind == ending) channel.send({message.kind});
}

}  // namespace

HeartbeatEnd run_heartbeat(Channel& channel, std::chrono::milliseconds timeout,
                           bool expects_answers,
                           const std::function<void(const Failure&)>& on_ending,
                           const std::function<void(bool)>& on_regroup) {
  const std::chrono::milliseconds tick = heartbeat_interval(timeout);
  AwakeClock clock(tick);
  std::chrono::milliseconds last_heard{};
  std::chrono::milliseconds next_beat{};
  while (true) {
    while (const std::optional<Message> message = channel.next()) {
      if (message->kind == Message::Kind::dismissed) return HeartbeatEnd::dismissed;
      obey(*message, channel, on_ending, on_regroup);
    }
    const std::chrono::milliseconds now = clock.now();
    if (now >= next_beat) {
      next_beat = now + tick;
      channel.send_heartbeat();
    }
    if (has_event(channel.descriptor(), POLLIN, next_beat - now)) {
      if (!channel.read_some()) return HeartbeatEnd::closed;
      last_heard = clock.now();
    } else if (expects_answers && clock.now() - last_heard > timeout) {
      return HeartbeatEnd::silent;
    }
  }
}

}  // namespace shardlm
