// The time for a cache line to go from one core to another and back. Usage: round_trip CORE CORE. Prints nanoseconds.
#include <sched.h>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

constexpr long TRIPS = 20000;
alignas(128) std::atomic<long> turn;

// Takes every other turn from `first` on, and returns the nanoseconds from each to the next.
double take_turns(int core, long first) {
  cpu_set_t cores = {};
  CPU_SET(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
  auto start = std::chrono::steady_clock::now();
  for (long trip = 0; trip <= TRIPS; trip++) {
    while (turn != 2 * trip + first) {}
    // By now the other thread is running too.
    if (trip == 1) start = std::chrono::steady_clock::now();
    turn = 2 * trip + first + 1;
  }
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / (TRIPS - 1);
}

int main(int, char** argv) {
  std::thread other(take_turns, atoi(argv[2]), 1);
  printf("%.0f\n", take_turns(atoi(argv[1]), 0));
  other.join();
}
