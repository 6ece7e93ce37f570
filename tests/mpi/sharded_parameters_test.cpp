#include "train/sharding/sharded_parameters.h"

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "comm/exchange.h"
#include "comm/mpi/mpi_communicator.h"
#include "device/cpu/cpu_device.h"
#include "train/optimizer.h"

namespace shardlm {
namespace {

class Ones final : public ParameterSource {
 public:
  DType dtype(const Parameter& /*parameter*/) const override { return DType::f32; }
  void read_rows(const Parameter& /*parameter*/, Range rows,
                 std::span<std::byte> target) const override {
    std::fill_n(reinterpret_cast<float*>(target.data()), rows.size(), 1.0F);
  }
};

using Values = std::vector<std::vector<float>>;

class Shards : public testing::TestWithParam<std::tuple<Sharding, bool>> {
 protected:
  // A unit for each size.
  void start(const std::vector<int64_t>& sizes, const OptimizerSettings& settings) {
    std::vector<Unit<FlatShape>> shapes(sizes.size());
    for (size_t unit = 0; unit < sizes.size(); ++unit) {
      shapes[unit].trained.append({.name = std::to_string(unit), .rows = sizes[unit]});
    }
    const Partition partition{rank, std::vector<double>(world->size(), 1.0)};
    parameters = std::make_unique<ShardedParameters>(
        *device, *queue, *stream, shapes,
        ShardSettings{std::get<Sharding>(GetParam()), DType::f32, partition, false, overlap});
    optimizer = std::make_unique<Optimizer>(*device, *queue, *parameters, settings);
    parameters->load(Ones(), Ones());
    parameters->publish_all();
  }

  void add_gradients(const Values& own, Accumulation accumulation) {
    for (int64_t unit = std::ssize(own) - 1; unit >= 0; --unit) {
      const Gradients gradients = parameters->open_gradients(unit, accumulation);
      auto* target = gradients.values.row<float>(0);
      for (size_t index = 0; index < own[unit].size(); ++index) {
        target[index] = own[unit][index] + (gradients.accumulate ? target[index] : 0);
      }
      parameters->close_gradients(unit, accumulation);
    }
  }

  // Returns the gradient's norm.
  double update(int64_t steps_done, double learning_rate) {
    double squares = 0;
    for (const double part : all_gather_values(*world, parameters->finish_gradients().total())) {
      squares += part;
    }
    optimizer->step(steps_done, learning_rate, std::sqrt(squares));
    return std::sqrt(squares);
  }

  void expect_weights(const Values& expected) {
    for (int64_t unit = 0; unit < std::ssize(expected); ++unit) {
      parameters->acquire(unit);
      const float* weights = parameters->layout().units[unit].trained.weights.row<float>(0);
      for (size_t index = 0; index < expected[unit].size(); ++index) {
        EXPECT_NEAR(weights[index], expected[unit][index], 1e-5) << unit << " " << index;
      }
    }
  }

  bool overlap = std::get<bool>(GetParam());
  std::unique_ptr<Communicator> world = mpi_communicator(MPI_COMM_WORLD);
  int rank = world->rank();
  std::unique_ptr<Device> device = open_cpu_device({});
  std::unique_ptr<Queue> queue = device->create_queue();
  std::unique_ptr<CommStream> stream = open_comm_stream(*world, *device, *queue, overlap);
  std::unique_ptr<ShardedParameters> parameters;
  std::unique_ptr<Optimizer> optimizer;
};

TEST_P(Shards, OfUnevenTensorsUpdateAsOneRankWould) {
  const std::vector<int64_t> sizes{9, 12, 20, 20, 12, 3, 1};
  start(sizes, {.kind = OptimizerKind::sgd, .momentum = 0.5, .max_grad_norm = 0});
  const auto gradients_of = [&](int64_t seed) {
    Values values;
    for (const int64_t size : sizes) {
      std::vector<float>& unit = values.emplace_back();
      for (int64_t index = 0; index < size; ++index) {
        unit.push_back(std::sin(static_cast<float>((seed * 31) + (size * 7) + index)));
      }
    }
    return values;
  };

  Values weights;
  Values velocity;
  for (const int64_t size : sizes) {
    weights.emplace_back(size, 1.0F);
    velocity.emplace_back(size, 0.0F);
  }
  const int64_t parts = int64_t{2} * world->size();
  for (int64_t step = 0; step < 3; ++step) {
    add_gradients(gradients_of((step * parts) + rank), {true, false});
    add_gradients(gradients_of((step * parts) + rank + world->size()), {false, true});
    update(step, 0.1);

    for (size_t unit = 0; unit < sizes.size(); ++unit) {
      for (int64_t index = 0; index < sizes[unit]; ++index) {
        velocity[unit][index] *= 0.5F;
        for (int64_t part = 0; part < parts; ++part) {
          velocity[unit][index] += gradients_of((step * parts) + part)[unit][index];
        }
        weights[unit][index] -= 0.1F * velocity[unit][index];
      }
    }
    expect_weights(weights);
  }
}

TEST_P(Shards, WithNormsThreeAndFourAreAllClippedByFive) {
  start({2, 1}, {.kind = OptimizerKind::sgd, .max_grad_norm = 1});
  add_gradients(rank == 0 ? Values{{3, 4}, {0}} : Values{{0, 0}, {0}}, {});
  EXPECT_DOUBLE_EQ(update(0, 1), 5);
  expect_weights({{0.4F, 0.2F}, {1}});
}

INSTANTIATE_TEST_SUITE_P(
    Mpi, Shards,
    testing::Combine(testing::Values(Sharding::nothing, Sharding::optimizer_state,
                                     Sharding::gradients, Sharding::parameters),
                     testing::Bool()));

}  // namespace
}  // namespace shardlm
