// Fine-tunes a model for a few steps, with the strategy of your choice.
//
//   mpiexec -n 2 fine_tune HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl pirate fsdp
#include <mpi.h>

#include <shardlm/shardlm.h>

#include <iostream>
#include <map>
#include <string>

namespace {

shardlm::Strategy strategy_named(const std::string& name) {
  using enum shardlm::Strategy;
  const std::map<std::string, shardlm::Strategy> strategies{
      {"ddp", ddp}, {"zero1", zero1}, {"zero2", zero2}, {"zero3", zero3}, {"fsdp", fsdp}};
  if (!strategies.contains(name)) {
    throw shardlm::InputError("the strategies are ddp, zero1, zero2, zero3 and fsdp, not " + name);
  }
  return strategies.at(name);
}

void print_step(const shardlm::StepReport& report) {
  std::cout << "step " << report.step << '/' << report.total_steps << ": loss " << report.loss
            << '\n'
            << std::flush;
}

}  // namespace

int main(int argc, char** argv) {
  int thread_level = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &thread_level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);

  int exit_code = 0;
  try {
    if (argc != 5) throw shardlm::InputError("usage: fine_tune MODEL DATA OUTPUT STRATEGY");
    shardlm::train(MPI_COMM_WORLD, {.model = argv[1],
                                    .data = argv[2],
                                    .output = argv[3],
                                    .strategy = strategy_named(argv[4]),
                                    .steps = 8,
                                    .learning_rate = 3e-4,
                                    .on_step = print_step});
  } catch (const shardlm::InputError& error) {
    // Every rank is here, so the job can end in good order.
    if (rank == 0) std::cerr << error.what() << '\n';
    exit_code = 2;
  } catch (const shardlm::Error& error) {
    std::cerr << "rank " << rank << ": " << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
  return exit_code;
}
