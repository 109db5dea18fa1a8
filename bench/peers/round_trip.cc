// Prints the nanoseconds that a cache line takes from one core to another and back, for the first two that it may use.
#include <atomic>
#include <thread>
#include "timing.h"

constexpr long TRIPS = 20000;
alignas(128) std::atomic<long> turn;

// Takes every other turn from `first` on, and returns the nanoseconds from each to the next.
double take_turns(int first) {
  pin(first);
  auto start = std::chrono::steady_clock::now();
  for (long trip = 0; trip <= TRIPS; trip++) {
    while (turn != 2 * trip + first) {}
    // By now the other thread is running too.
    if (trip == 1) start = std::chrono::steady_clock::now();
    turn = 2 * trip + first + 1;
  }
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / (TRIPS - 1);
}

int main() {
  std::thread other(take_turns, 1);
  printf("%.0f\n", take_turns(0));
  other.join();
}
