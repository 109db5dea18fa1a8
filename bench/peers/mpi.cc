// Collectives of f32 through MPI, with the buffers that `allhands bench` uses: in place for allreduce and broadcast.
// Usage: mpi [COLLECTIVE BYTES]... Prints "collective bytes microseconds" on rank 0.
#include <mpi.h>
#include <string>
#include "timing.h"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm world = MPI_COMM_WORLD;
  int rank, ranks;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &ranks);
  auto barrier = [&] { MPI_Barrier(world); };
  auto slowest = [&](std::vector<double>& times) {
    MPI_Allreduce(MPI_IN_PLACE, times.data(), times.size(), MPI_DOUBLE, MPI_MAX, world);
  };
  for (int arg = 1; arg + 1 < argc; arg += 2) {
    std::string name = argv[arg];
    size_t bytes = atol(argv[arg + 1]);
    int count = bytes / 4, block = count / ranks;
    std::vector<float> whole_buffer(count, 1.f), other_buffer(name == "all_to_all" ? count : block, 1.f);
    float *whole = whole_buffer.data(), *other = other_buffer.data();
    auto time = [&](const char* collective, auto call) {
      if (name != collective) return;
      double us = median_us(bytes, barrier, slowest, call);
      if (!rank) printf("%s %zu %.3f\n", collective, bytes, us);
    };
    time("all_reduce", [&] { MPI_Allreduce(MPI_IN_PLACE, whole, count, MPI_FLOAT, MPI_SUM, world); });
    time("broadcast", [&] { MPI_Bcast(whole, count, MPI_FLOAT, 0, world); });
    time("all_gather", [&] { MPI_Allgather(other, block, MPI_FLOAT, whole, block, MPI_FLOAT, world); });
    time("reduce_scatter", [&] { MPI_Reduce_scatter_block(whole, other, block, MPI_FLOAT, MPI_SUM, world); });
    time("all_to_all", [&] { MPI_Alltoall(whole, block, MPI_FLOAT, other, block, MPI_FLOAT, world); });
  }
  MPI_Finalize();
}
