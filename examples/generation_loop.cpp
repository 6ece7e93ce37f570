// Steps a model inside this program's own MPI job, and times it for each batch size.
//
//   mpiexec -n 2 generation_loop HuggingFaceTB/SmolLM2-135M-Instruct "The tide"
#include <mpi.h>

#include <shardlm/shardlm.h>

#include <iostream>
#include <vector>

namespace {

constexpr int output_length = 16;
constexpr int warm_up = 1;
constexpr int iterations = 2;

// Returns the tokens of the batch's first sequence.
shardlm::TokenIds generate_once(shardlm::TpDecoder& decoder, shardlm::LogitProcessor& logits) {
  decoder.reset_generate_progress();
  decoder.forward_context();
  shardlm::TokenIds reply{logits.forward().front()};
  while (reply.size() < output_length) {
    decoder.forward_generate();
    reply.push_back(logits.forward().front());
  }
  decoder.sync();
  return reply;
}

void run(const char* model, const char* text, int rank) {
  shardlm::TpDecoder decoder(MPI_COMM_WORLD, {.model = model});
  const shardlm::TokenIds prompt = decoder.encode(text);

  for (const int batch_size : {1, 4}) {
    shardlm::LogitProcessor logits(decoder, {.temperature = 0});
    decoder.set_prompts(std::vector(batch_size, prompt));

    shardlm::TokenIds reply;
    double seconds = 0;
    for (int iteration = -warm_up; iteration < iterations; ++iteration) {
      const double start = MPI_Wtime();
      reply = generate_once(decoder, logits);
      if (iteration >= 0) seconds += MPI_Wtime() - start;
    }
    if (rank != 0) continue;
    std::cout << "batch of " << batch_size << ", "
              << iterations * batch_size * output_length / seconds
              << " tokens/s:" << decoder.decode(reply) << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  int thread_level = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &thread_level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);

  int exit_code = 0;
  try {
    if (argc != 3) throw shardlm::InputError("usage: generation_loop MODEL PROMPT");
    run(argv[1], argv[2], rank);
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
