// One timing method for every peer: median over 9 batches of back-to-back calls, in microseconds a call.
#pragma once
#include <sched.h>
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

inline std::vector<size_t> sizes_from_env() {
  const char* text = getenv("SIZES");
  if (!text) return {8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20};
  std::vector<size_t> sizes;
  for (char* end; *text; text = *end ? end + 1 : end) sizes.push_back(strtoull(text, &end, 10));
  return sizes;
}

// Binds this thread to the core at `index` among those that it may use.
inline void pin(int index) {
  cpu_set_t allowed, chosen = {};
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (int core = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &allowed) && index-- == 0) CPU_SET(core, &chosen);
  if (sched_setaffinity(0, sizeof chosen, &chosen)) fputs("there are too few cores\n", stderr), exit(1);
}

// `slowest` replaces each batch's time with the greatest that any rank has, since a rank that only sends is done
// before its data arrives.
template <class Barrier, class Slowest, class Call>
double median_us(size_t bytes, Barrier barrier, Slowest slowest, Call call) {
  size_t calls = std::clamp<size_t>((32 << 20) / bytes, 1, getenv("CALLS") ? atol(getenv("CALLS")) : 200);
  std::vector<double> batches;
  for (int batch = 0; batch < 10; batch++) {
    barrier();
    auto start = std::chrono::steady_clock::now();
    for (size_t i = 0; i < calls; i++) call();
    std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    if (batch) batches.push_back(took.count() / calls);
  }
  slowest(batches);
  std::sort(batches.begin(), batches.end());
  return batches[batches.size() / 2];
}

// For calls in which every rank waits for every other.
template <class Barrier, class Call>
double median_us(size_t bytes, Barrier barrier, Call call) {
  return median_us(bytes, barrier, [](std::vector<double>&) {}, call);
}
