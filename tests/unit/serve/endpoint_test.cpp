#include "serve/http/endpoint.h"

#include <gmock/gmock.h>

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>
#include <array>
#include <future>
#include <thread>

#include "support/input_error.h"

namespace shardlm::http {
namespace {

using namespace std::chrono_literals;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

// Time limits that no test meets, unless it shortens one.
Limits patient() {
  return {.idle_time = 1h,
          .head_time = 1h,
          .body_time = 1h,
          .write_time = 1h,
          .silence = 1h,
          .closing_time = 1h};
}

class Client {
 public:
  explicit Client(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  }
  Client(const Client&) = delete;
  ~Client() { close(socket_); }

  Client& say(std::string_view bytes) {
    EXPECT_EQ(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
    return *this;
  }

  // What arrives until that includes `mark`, or without one, until the server hangs up.
  std::string hear(std::string_view mark = "") const {
    std::string heard;
    std::array<char, 65536> piece{};
    while (mark.empty() || heard.find(mark) == std::string::npos) {
      const ssize_t count = recv(socket_, piece.data(), piece.size(), 0);
      if (count <= 0) break;
      heard.append(piece.data(), count);
    }
    return heard;
  }

 private:
  int socket_;
};

// Echoes a body, but turns /denied away and leaves the answer to /later to the test.
class ServerContext final : public Handler {
 public:
  explicit ServerContext(Limits limits = patient()) : endpoint("127.0.0.1", 0, limits) {
    endpoint.start(*this);
  }
  ~ServerContext() override { endpoint.close(); }

  Client connect() const { return Client(endpoint.port()); }
  std::shared_ptr<Exchange> later() { return later_.get_future().get(); }

  std::optional<Response> screen(const Request& head) override {
    return head.path == "/denied" ? std::optional(refusal(head.path, 401, "no")) : std::nullopt;
  }
  void handle(Request request, std::shared_ptr<Exchange> exchange) override {
    if (request.path == "/later") {
      later_.set_value(exchange);
    } else {
      exchange->respond({.body = "[" + request.body + "]"});
    }
  }
  void record(const Outcome& outcome) override { statuses.push_back(outcome.status); }
  Headers common_headers(const Request& /*head*/) const override { return {}; }
  Response refusal(std::string_view /*path*/, int status,
                   const std::string& message) const override {
    return {.status = status, .body = message};
  }

  // To be read once the endpoint has closed.
  std::vector<int> statuses;
  Endpoint endpoint;

 private:
  std::promise<std::shared_ptr<Exchange>> later_;
};

constexpr std::string_view ask_later = "GET /later HTTP/1.1\r\n\r\n";

std::string post(std::string_view body) {
  return fmt::format("POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n{}", body.size(), body);
}

// Ready once the exchange has let go of its work.
std::future<void> end_of_work(Exchange& exchange) {
  const auto work = std::make_shared<std::promise<void>>();
  auto ended = work->get_future();
  exchange.hold(work);
  return ended;
}

TEST(Endpoint, AnswersPipelinedAndChunkedRequestsInOrder) {
  const ServerContext server;
  const std::string heard = server.connect()
                                .say(post("one") + "HEAD / HTTP/1.1\r\n\r\n" +
                                     "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"
                                     "Connection: close\r\n\r\n1\r\nt\r\n2\r\nwo\r\n0\r\n\r\n")
                                .hear();
  EXPECT_EQ(heard,
            "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: keep-alive\r\n\r\n[one]"
            "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: keep-alive\r\n\r\n"
            "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\n[two]");
}

TEST(Endpoint, AsksForABodyOnlyIfItWillReadIt) {
  const ServerContext server;
  const auto head = [](std::string_view path, size_t length) {
    return fmt::format("POST {} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n",
                       path, length);
  };
  Client client = server.connect();
  EXPECT_EQ(client.say(head("/", 2)).hear("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  EXPECT_THAT(client.say("hi").hear("]"), EndsWith("[hi]"));
  EXPECT_THAT(client.say(head("/denied", 2)).hear(), StartsWith("HTTP/1.1 401"));
  EXPECT_THAT(server.connect().say(head("/", 1U << 30U)).hear(), StartsWith("HTTP/1.1 413"));
}

TEST(Endpoint, RefusesWhatIsTooLargeOrIsNotHttp) {
  Limits limits = patient();
  limits.body_bytes = 4;
  const ServerContext server(limits);
  const std::string chunked = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n";
  const std::vector<std::pair<std::string, std::string>> cases{
      {chunked + "\r\n5\r\nfives\r\n0\r\n\r\n", "413"},
      {chunked + "\r\n1;" + std::string(200'000, 'x'), "400"},
      {chunked + "Content-Length: 1\r\n\r\n", "400"},
      {"GET / HTTP/1.1\r\nCookie: " + std::string(40'000, 'x') + "\r\n\r\n", "431"},
      {"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "400"},
      {"\x16\x03\x01 hello", "400"}};
  for (const auto& [request, status] : cases) {
    EXPECT_THAT(server.connect().say(request).hear(), StartsWith("HTTP/1.1 " + status));
  }
}

TEST(Endpoint, GivesUpOnASlowOrIdleClient) {
  const auto heard_with_short = [](auto time, std::string_view request) {
    Limits limits = patient();
    limits.*time = 10ms;
    return ServerContext(limits).connect().say(request).hear();
  };
  EXPECT_EQ(heard_with_short(&Limits::head_time, ""), "");
  EXPECT_THAT(heard_with_short(&Limits::idle_time, post("hi")), EndsWith("[hi]"));
  EXPECT_THAT(heard_with_short(&Limits::body_time, "POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\nh"),
              StartsWith("HTTP/1.1 408"));
}

TEST(Endpoint, HoldsOnlySoManyLargeBodies) {
  Limits limits = patient();
  limits.large_body_bytes = 4;
  limits.large_bodies = 1;
  const ServerContext server(limits);
  Client first = server.connect();
  first.say("POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n")
      .hear("\r\n\r\n");
  EXPECT_THAT(server.connect().say(post("large")).hear(), StartsWith("HTTP/1.1 503"));
  EXPECT_THAT(server.connect().say(post("tiny")).hear("]"), EndsWith("[tiny]"));
  EXPECT_THAT(first.say("first").hear("]"), EndsWith("[first]"));
  EXPECT_THAT(first.say(post("again")).hear("]"), EndsWith("[again]"));
}

TEST(Endpoint, StartsAStreamAtOnceAndCommentsOnSilence) {
  Limits limits = patient();
  limits.silence = 1ms;
  ServerContext server(limits);
  Client client = server.connect();
  client.say(ask_later);
  const auto exchange = server.later();
  exchange->start_events();
  EXPECT_THAT(client.hear("b\r\n: waiting\n\n\r\n"), HasSubstr("text/event-stream"));
  exchange->send_event("news");
  exchange->end_events();
  EXPECT_THAT(client.hear("\r\n0\r\n\r\n"), HasSubstr("c\r\ndata: news\n\n\r\n"));
  EXPECT_THAT(client.say(post("next")).hear("]"), EndsWith("[next]"));
}

TEST(Endpoint, StreamsWithoutChunksToAnOldClient) {
  ServerContext server;
  Client client = server.connect();
  client.say("GET /later HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
  const auto exchange = server.later();
  exchange->send_event("early");
  exchange->end_events();
  exchange->start_events();
  EXPECT_THAT(client.hear(), AllOf(Not(HasSubstr("chunked")), EndsWith("\r\n\r\ndata: early\n\n")));
}

TEST(Endpoint, DropsTheWorkOfAClientThatLeavesBeforeAnyAnswer) {
  ServerContext server;
  std::future<void> ended;
  {
    Client client = server.connect();
    client.say(ask_later);
    ended = end_of_work(*server.later());
    client.say("\r\n");
    EXPECT_EQ(ended.wait_for(0s), std::future_status::timeout);
  }
  EXPECT_EQ(ended.wait_for(5min), std::future_status::ready);
}

TEST(Endpoint, DropsAClientThatDoesNotRead) {
  Limits limits = patient();
  limits.write_time = 10ms;
  ServerContext server(limits);
  Client client = server.connect();
  client.say(ask_later);
  const auto exchange = server.later();
  const auto ended = end_of_work(*exchange);
  constexpr size_t size = 64 * mebibyte;
  exchange->respond({.body = std::string(size, 'x')});
  EXPECT_EQ(ended.wait_for(5min), std::future_status::ready);
  EXPECT_LT(client.hear().size(), size);
}

TEST(Endpoint, EndsAStreamWhoseBacklogIsFullWithAnError) {
  Limits limits = patient();
  limits.backlog_bytes = 4;
  ServerContext server(limits);
  Client client = server.connect();
  client.say(ask_later);
  const auto exchange = server.later();
  exchange->send_event("one");
  exchange->send_event("two");
  exchange->end_events();
  exchange->start_events();
  EXPECT_THAT(client.hear("\r\n0\r\n\r\n"), HasSubstr("data: the client left more than 4 bytes"));
}

TEST(Endpoint, FinishesAnAnswerWhenItCloses) {
  ServerContext server;
  Client idle = server.connect();
  idle.say(post("")).hear("]");
  Client waiting = server.connect();
  waiting.say(ask_later);
  const auto exchange = server.later();
  const std::jthread closer([&] { server.endpoint.close(); });
  EXPECT_EQ(idle.hear(), "");
  exchange->respond({.body = "last"});
  EXPECT_THAT(waiting.hear(), EndsWith("Connection: close\r\n\r\nlast"));
}

TEST(Endpoint, ClosesInSpiteOfAnAnswerThatNeverComes) {
  Limits limits = patient();
  limits.closing_time = 10ms;
  ServerContext server(limits);
  Client client = server.connect();
  client.say(ask_later);
  const auto exchange = server.later();
  server.endpoint.close();
  EXPECT_TRUE(exchange->closed());
  EXPECT_THAT(client.hear(), StartsWith("HTTP/1.1 503"));
}

TEST(Endpoint, EndsAStreamThatOutlastsItsClosingWithAnErrorAfterAWholeEvent) {
  Limits limits = patient();
  limits.backlog_bytes = 64 * mebibyte;
  ServerContext server(limits);
  Client client = server.connect();
  client.say("GET /later HTTP/1.0\r\n\r\n");
  const auto exchange = server.later();
  for (int event = 0; event < 4096; ++event)
    exchange->send_event(std::string(8000, 'x') + "!");
  exchange->end_events();
  exchange->start_events();
  client.hear("!");
  server.endpoint.abandon("over");
  EXPECT_THAT(client.hear(), EndsWith("x!\n\ndata: over\n\n"));
  server.endpoint.close();
  EXPECT_THAT(server.statuses, testing::ElementsAre(503));
}

TEST(Endpoint, RecordsEachRequestOnceHoweverItEnds) {
  ServerContext server;
  server.connect().say(post("one") + "GET /denied HTTP/1.1\r\n\r\nnonsense\r\n\r\n").hear();
  std::future<void> ended;
  {
    Client client = server.connect();
    client.say(ask_later);
    ended = end_of_work(*server.later());
  }
  ended.wait();
  server.endpoint.close();
  EXPECT_THAT(server.statuses, testing::ElementsAre(200, 401, 400, hung_up_status));
}

TEST(Endpoint, NamesThePortThatIsInUse) {
  const ServerContext server;
  const int port = server.endpoint.port();
  EXPECT_THAT([&] { Endpoint("127.0.0.1", port); }, refuses_with(fmt::format("--port {}", port)));
}

}  // namespace
}  // namespace shardlm::http
