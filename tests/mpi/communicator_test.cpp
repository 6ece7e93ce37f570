// Every rank draws the same cases from one seed. A failed check must not skip a collective, so
// there are no ASSERTs.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <thread>

#include "base/host_name.h"
#include "comm/exchange.h"
#include "comm/mpi/mpi_communicator.h"
#include "comm/tensor_link.h"
#include "device/cpu/cpu_device.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::StrEq;
using testing::ThrowsMessage;
using Bytes = std::vector<std::byte>;

// More than the window's slots and the message buffer hold.
constexpr int64_t large_bytes = 9 * mebibyte;

// The CPU, claiming to be a device that the host cannot address.
class RemoteDevice final : public Device {
 public:
  std::string description() const override { return "remote"; }
  bool is_host() const override { return false; }
  std::string memory_id() const override { return "shared by all ranks"; }
  MemoryBudget memory_budget() const override { return cpu_->memory_budget(); }
  Buffer allocate(int64_t bytes, MemoryUse use) override { return cpu_->allocate(bytes, use); }
  std::unique_ptr<Queue> create_queue() override { return cpu_->create_queue(); }

 private:
  std::unique_ptr<Device> cpu_ = open_cpu_device({});
};

struct Shape {
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  // Elements after each row, which nothing may touch.
  int64_t padding = 0;

  int64_t bytes() const { return rows * (columns + padding) * size_of(dtype); }
  Tensor over(Bytes& memory) const {
    return {memory.data(), dtype, rows, columns, columns + padding};
  }
};

void fill(const Tensor& tensor, int value) {
  for (int64_t row = 0; row < tensor.rows && tensor.columns > 0; ++row) {
    std::memset(tensor.row(row), value, tensor.row_bytes());
  }
}

bool same(const Bytes& left, const Bytes& right) {
  return left.size() == right.size() &&
         (left.empty() || std::memcmp(left.data(), right.data(), left.size()) == 0);
}

struct Layout {
  const char* name;
  Transport transport;
  // Ranks with the same answer pretend to be alone on a host.
  int (*island_of)(int rank);
};

void PrintTo(const Layout& layout, std::ostream* stream) {  // NOLINT(readability-identifier-naming)
  *stream << layout.name;
}

constexpr std::array layouts{
    Layout{"Window", Transport::fastest, [](int /*rank*/) { return 0; }},
    Layout{"Messages", Transport::messages, [](int /*rank*/) { return 0; }},
    // One rank on the first host, then two on each.
    Layout{"TwoLevels", Transport::fastest, [](int rank) { return (rank + 1) / 2; }},
    Layout{"HostsInTurns", Transport::fastest, [](int rank) { return rank % 2; }}};

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

class Ranks : public testing::TestWithParam<Layout> {
 protected:
  static std::unique_ptr<Communicator> connect(const WaitPolicy& policy = {.timeout = 60s}) {
    return mpi_communicator(MPI_COMM_WORLD, policy, GetParam().transport,
                            GetParam().island_of(world_rank()));
  }

  int64_t draw(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random);
  }

  Bytes draw_bytes(int64_t count) {
    Bytes bytes(round_up(count, sizeof(uint64_t)));
    for (size_t offset = 0; offset < bytes.size(); offset += sizeof(uint64_t)) {
      const uint64_t word = random();
      std::memcpy(&bytes[offset], &word, sizeof(word));
    }
    bytes.resize(count);
    return bytes;
  }

  Shape draw_shape(int64_t columns) {
    return {draw(0, 1) == 0 ? DType::f32 : DType::bf16, draw(0, 5), columns, draw(0, 2)};
  }

  // A third of the shares are empty.
  Split draw_split() {
    std::vector<int64_t> sizes(size);
    std::ranges::generate(sizes, [&] { return draw(0, 2) == 0 ? 0 : draw(1, 300); });
    return Split::of_sizes(sizes);
  }

  template <class Link>
  void check_gather(Link& link, const Shape& shape, const Split& columns) {
    Bytes whole = draw_bytes(shape.bytes());
    Bytes own = whole;
    for (int other = 0; other < size; ++other) {
      if (other != rank) fill(shape.over(own).slice_columns(columns.share(other)), 0xEE);
    }
    link.all_gather_columns(shape.over(own), columns);
    EXPECT_TRUE(same(own, whole)) << shape.rows << " x " << shape.columns << " on rank " << rank;
  }

  template <class Link>
  void check_merge(Link& link, const Shape& shape) {
    Bytes whole = draw_bytes(shape.bytes());
    Bytes own = whole;
    const Split parts = Split::even(shape.columns, 3);
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int part = 0; part < parts.parts(); ++part) {
        const auto cells = [&](Bytes& memory) {
          return shape.over(memory).slice_rows({row, row + 1}).slice_columns(parts.share(part));
        };
        const int64_t owner = draw(-1, size - 1);
        if (owner != rank) fill(cells(own), 0);
        if (owner < 0) fill(cells(whole), 0);
      }
    }
    link.merge(shape.over(own));
    EXPECT_TRUE(same(own, whole)) << shape.rows << " x " << shape.columns << " on rank " << rank;
  }

  // Small integers add up exactly, in any order.
  template <class Link>
  void check_reduce_scatter(Link& link, const Split& columns) {
    check_sums<float>(link, columns, DType::f32);
    check_sums<double>(link, columns, DType::f64);
  }

  template <class Element, class Link>
  void check_sums(Link& link, const Split& columns, DType dtype) {
    const auto term = [](int from, int64_t column) { return (from + 1) * (column % 251); };
    std::vector<Element> own(columns.total());
    std::vector<Element> expected(columns.total());
    for (int64_t column = 0; column < columns.total(); ++column) {
      own[column] = static_cast<Element>(term(rank, column));
      for (int from = 0; from < size; ++from) {
        if (from != rank && !columns.share(rank).contains(column)) continue;
        expected[column] += static_cast<Element>(term(from, column));
      }
    }
    link.reduce_scatter(Tensor::dense(own.data(), dtype, 1, columns.total()), columns);
    EXPECT_TRUE(own == expected) << columns.total() << " elements on rank " << rank;
  }

  void check_broadcast(int64_t count, decltype(&Communicator::broadcast) broadcast) {
    const auto root = static_cast<int>(draw(0, size - 1));
    const Bytes sent = draw_bytes(count);
    Bytes own = rank == root ? sent : Bytes(count);
    (*world.*broadcast)(own, root);
    EXPECT_TRUE(same(own, sent)) << count << " bytes from rank " << root << " on rank " << rank;
  }

  template <class Link>
  void check_tensor_collectives(Link& link, int cases) {
    for (int index = 0; index < cases; ++index) {
      const Split columns = draw_split();
      check_gather(link, draw_shape(columns.total()), columns);
      check_reduce_scatter(link, columns);
      if (draw(0, 2) == 0) check_merge(link, draw_shape(draw(0, 300)));
    }
  }

  std::unique_ptr<Communicator> world = connect();
  int rank = world->rank();
  int size = world->size();
  int last = size - 1;
  std::mt19937_64 random{1};
};

TEST_P(Ranks, AreThoseOfTheCallersCommunicator) {
  EXPECT_EQ(rank, world_rank());
  int first_neighbour = 0;
  while (GetParam().island_of(first_neighbour) != GetParam().island_of(last)) {
    ++first_neighbour;
  }
  EXPECT_EQ(world->host_of(last), first_neighbour);

  MPI_Comm same_parity = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &same_parity);
  const auto half = mpi_communicator(same_parity, {}, GetParam().transport);
  MPI_Comm_free(&same_parity);
  std::vector<int> members;
  for (int member = rank % 2; member < size; member += 2) {
    members.push_back(member);
  }
  EXPECT_EQ(all_gather_values(*half, rank), members);
}

TEST_P(Ranks, GatherMergeAndReduceUnevenAndEmptyShares) {
  check_tensor_collectives(*world, 100);
}

TEST_P(Ranks, GatherOnTheFirstAlone) {
  for (int index = 0; index < 30; ++index) {
    const Split columns = index == 0 ? Split::even(large_bytes / 4, size) : draw_split();
    const Shape shape =
        index == 0 ? Shape{DType::f32, 1, columns.total()} : draw_shape(columns.total());
    const Bytes whole = draw_bytes(shape.bytes());
    Bytes own = whole;
    for (int other = 0; other < size; ++other) {
      if (other != rank) fill(shape.over(own).slice_columns(columns.share(other)), 0xEE);
    }
    world->gather_columns(shape.over(own), columns);
    EXPECT_TRUE(rank != 0 || same(own, whole)) << shape.rows << " x " << shape.columns;
  }
}

TEST_P(Ranks, PassMessagesOfAnySizeAlongAndCountThem) {
  const Traffic before = world->traffic();
  for (const int64_t count : {int64_t{0}, int64_t{100}, large_bytes}) {
    const Bytes sent = draw_bytes(count);
    Bytes own = rank == 0 ? sent : Bytes(count);
    if (rank > 0)
      (*world.*(count == 100 ? &Communicator::receive_when_ready : &Communicator::receive))(
          own, rank - 1);
    if (rank < last) world->send(own, rank + 1);
    EXPECT_TRUE(same(own, sent)) << count << " bytes on rank " << rank;
  }
  const Traffic traffic = world->traffic() - before;
  EXPECT_EQ(traffic.calls, (rank > 0 ? 3 : 0) + (rank < last ? 3 : 0));
  EXPECT_EQ(traffic.received_bytes, rank > 0 ? 100 + large_bytes : 0);
}

TEST_P(Ranks, FormSubgroupsThatKnowTheirHosts) {
  const auto group_of = [](int member) { return member < 3 ? 0 : 1; };
  const std::unique_ptr<Communicator> group = world->subgroup(group_of(rank));
  const std::vector<int> members = all_gather_values(*group, rank);
  EXPECT_EQ(group->size(), rank < 3 ? std::min(size, 3) : size - 3);
  EXPECT_EQ(members.at(group->rank()), rank);
  for (int member = 0; member < group->size(); ++member) {
    const auto host_of = [&](int other) { return world->host_of(other); };
    EXPECT_EQ(members[group->host_of(member)],
              *std::ranges::find(members, host_of(members[member]), host_of));
  }
}

TEST_P(Ranks, BroadcastFromAnyRoot) {
  for (int index = 0; index < 30; ++index) {
    check_broadcast(draw(0, 3) * draw(0, 999), &Communicator::broadcast);
    check_broadcast(draw(0, 3) * draw(0, 999), &Communicator::broadcast_when_ready);
  }
}

TEST_P(Ranks, MoveLargePayloadsInPieces) {
  const Shape shape{DType::f32, 7, (large_bytes / 28) + 1, 3};
  std::vector<double> weights(size, 1.0);
  weights.back() = 4;
  check_gather(*world, shape, Split::weighted(shape.columns, weights));
  check_merge(*world, shape);
  check_reduce_scatter(*world, Split::weighted(large_bytes / 4, weights));
  check_broadcast(large_bytes + 1, &Communicator::broadcast);
  check_broadcast(large_bytes + 1, &Communicator::broadcast_when_ready);
}

TEST_P(Ranks, DoNotOverwriteWhatASlowRankHasYetToRead) {
  for (int value = 0; value < 20; ++value) {
    if (rank == last) std::this_thread::sleep_for(1ms);
    int received = rank == 0 ? value : -1;
    broadcast_value(*world, received, 0);
    EXPECT_EQ(received, value);
  }
}

TEST_P(Ranks, ExchangeSequencesOfAnyLength) {
  const auto text_of = [](int owner) { return std::string(3 * owner, 'a' + owner); };
  const std::vector<std::string> texts = all_gather_sequences(*world, text_of(rank));
  for (int owner = 0; owner < size; ++owner) {
    EXPECT_EQ(texts.at(owner), text_of(owner));
  }
  std::vector<double> numbers(rank + 1, rank);
  broadcast_sequence(*world, numbers, last);
  EXPECT_EQ(numbers, std::vector<double>(size, last));
}

TEST_P(Ranks, AgreeOnTheErrorOfTheLowestRank) {
  if (size == 1) GTEST_SKIP() << "one rank throws its error unchanged";
  const auto refuse = [&] {
    if (rank == 1) throw InputError("bad on {}", rank);
    if (rank > 1) throw std::runtime_error("broken");
  };
  const std::string place =
      world->host_of(1) == 0 ? "" : fmt::format("rank 1 on {}: ", own_host_name());
  EXPECT_THAT([&] { agree(*world, refuse); },
              ThrowsMessage<AgreedInputError>(StrEq(place + "bad on 1")));

  const auto fail = [&] {
    if (rank == last) throw std::logic_error("broken");
  };
  EXPECT_THAT([&] { agree(*world, fail); },
              ThrowsMessage<AgreedFailure>(StrEq(fmt::format("rank {}: broken", last))));
  EXPECT_NO_THROW(agree(*world, [] {}));
}

TEST_P(Ranks, LinkHostTensorsDirectlyAndOthersThroughTheHost) {
  const std::unique_ptr<Device> cpu = open_cpu_device({});
  RemoteDevice remote;
  for (Device* device : {cpu.get(), static_cast<Device*>(&remote)}) {
    const std::unique_ptr<Queue> queue = device->create_queue();
    const std::unique_ptr<TensorLink> link = link_ranks(*world, *device, *queue);
    check_tensor_collectives(*link, 20);
    EXPECT_EQ(link->is_replayable(), size == 1);
    EXPECT_EQ(link->seconds_spent() > 0, size > 1);
  }
}

TEST_P(Ranks, GiveUpOnARankThatDoesNotCome) {
  if (size == 1) GTEST_SKIP() << "one rank never waits";
  // Polling this one also lets MPI finish the barrier that the others abandon.
  const auto meeting = mpi_communicator(MPI_COMM_WORLD, {}, Transport::messages);
  // In two levels, only a rank without neighbours can finish what they have abandoned.
  const int late = GetParam().name == layouts[2].name ? 0 : last;
  const auto keep_waiting = [&] {
    const std::unique_ptr<Communicator> impatient = connect();
    if (rank == late) {
      meeting->barrier();
      impatient->barrier();
      throw std::runtime_error("the others have left, so cleaning up must not wait for them");
    }
    impatient->set_wait_policy({.timeout = 50ms});
    impatient->barrier();
  };
  if (rank == late) {
    EXPECT_THAT(keep_waiting, ThrowsMessage<std::runtime_error>(HasSubstr("have left")));
  } else {
    // Only the window shows who is missing, and there another rank may be late too.
    std::string message = "no answer from ";
    if (size == 2 && GetParam().name == layouts[0].name) message += "rank 1 in 0.05 s";
    EXPECT_THAT(keep_waiting, ThrowsMessage<RankTimeout>(HasSubstr(message)));
    meeting->barrier();
  }
  meeting->barrier();
}

TEST_P(Ranks, WaitForAnotherLibrarysWorkUntilTheDeadline) {
  int polls = 0;
  world->wait_until([&] { return ++polls == 3; });
  EXPECT_EQ(polls, 3);

  world->set_wait_policy({.timeout = 50ms});
  EXPECT_THAT([&] { world->wait_until([] { return false; }); },
              ThrowsMessage<RankTimeout>(HasSubstr("no answer from the other ranks in 0.05 s")));
}

TEST_P(Ranks, WaitPastTheDeadlineForARootThatMayTakeItsTime) {
  constexpr auto timeout = 500ms;
  world->barrier();
  // The root's own wait has a deadline, and on a busy host the others are slow to wake.
  if (rank != 0) world->set_wait_policy({.timeout = timeout});
  if (rank == 0) std::this_thread::sleep_for(timeout + 100ms);
  int value = rank == 0 ? 42 : 0;
  world->broadcast_when_ready(std::as_writable_bytes(std::span(&value, 1)), 0);
  EXPECT_EQ(value, 42);
}

INSTANTIATE_TEST_SUITE_P(Mpi, Ranks, testing::ValuesIn(layouts), testing::PrintToStringParamName());

}  // namespace
}  // namespace shardlm

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
  testing::InitGoogleMock(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
