// Finds the rank with the lowest loss through a custom reduction, and gives all ranks its weights.
//
//   cmake -B build && cmake --build build
//   allhands run --ranks 4 -- build/best

#include <allhands.h>

#include <cmath>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <tuple>
#include <vector>

namespace {

using Error = std::unique_ptr<allhands_error, decltype(&allhands_error_free)>;

void check(allhands_error* result) {
  if (const Error error{result, allhands_error_free}) throw std::runtime_error(error->message);
}

struct Close {
  void operator()(allhands_group* group) const { allhands_error_free(allhands_close(group)); }
};
using Group = std::unique_ptr<allhands_group, Close>;

Group join() {
  const char* settings[] = {"timeout=5min", nullptr};
  allhands_group* group;
  check(allhands_from_env(settings, &group));
  return Group{group};
}

struct Candidate {
  float loss;
  int rank;
};

void keep_best(void* left, const void* right, size_t count, void*) noexcept {
  auto* best = static_cast<Candidate*>(left);
  const auto* other = static_cast<const Candidate*>(right);
  for (size_t i = 0; i < count; ++i) {
    if (std::tie(other[i].loss, other[i].rank) < std::tie(best[i].loss, best[i].rank)) best[i] = other[i];
  }
}

}  // namespace

int main() try {
  Group world = join();
  const int rank = allhands_rank(world.get());
  std::vector<double> weights(1000, rank * 10.0);
  Candidate best{std::abs(rank - 2.25f), rank};

  allhands_op op;
  check(allhands_op_create(keep_best, nullptr, sizeof best, true, &op));
  const auto candidate = allhands_host(&best, sizeof best, ALLHANDS_U8);
  check(allhands_all_reduce(world.get(), candidate, candidate, op, nullptr));
  check(allhands_op_free(op));

  check(allhands_broadcast(world.get(), allhands_host(weights.data(), weights.size(), ALLHANDS_F64), best.rank, nullptr));
  std::cout << "rank " << best.rank << " has loss " << best.loss << " and weight " << weights.back() << '\n';
  check(allhands_close(world.release()));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
