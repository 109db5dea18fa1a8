// Collectives of f32 through Debian's libgloo-dev. An allreduce is the best of its three, and reduce-scatter is in place.
// Usage: gloo STORE_DIR [COLLECTIVE BYTES]..., with RANK, WORLD_SIZE and, across hosts, NODE_ADDR set.
// Prints "collective bytes microseconds" on rank 0.
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include "timing.h"

using Context = std::shared_ptr<gloo::Context>;
using Reduce = void (*)(void*, const void*, const void*, size_t);

static void barrier(const Context& context) {
  gloo::BarrierOptions options(context);
  gloo::barrier(options);
}

static double measure(const Context& context, const std::string& name, size_t bytes) {
  auto slowest = [&](std::vector<double>& times) {
    gloo::AllreduceOptions options(context);
    options.setOutput(times.data(), times.size());
    options.setReduceFunction(static_cast<Reduce>(&gloo::max<double>));
    gloo::allreduce(options);
  };
  auto time = [&](auto call) { return median_us(bytes, [&] { barrier(context); }, slowest, call); };
  int count = bytes / 4, block = count / context->size;
  std::vector<float> whole(count, 1.f), other(name == "all_to_all" ? count : block, 1.f);
  std::vector<float*> pointers{whole.data()};

  if (name == "all_reduce") {
    gloo::AllreduceOptions options(context);
    options.setOutput(whole.data(), count);
    options.setReduceFunction(static_cast<Reduce>(&gloo::sum<float>));
    gloo::AllreduceHalvingDoubling<float> halving(context, pointers, count);
    gloo::AllreduceRingChunked<float> chunked(context, pointers, count);
    return std::min({time([&] { gloo::allreduce(options); }), time([&] { halving.run(); }), time([&] { chunked.run(); })});
  }
  if (name == "broadcast") {
    gloo::BroadcastOptions options(context);
    options.setOutput(whole.data(), count);
    options.setRoot(0);
    return time([&] { gloo::broadcast(options); });
  }
  if (name == "all_gather") {
    gloo::AllgatherOptions options(context);
    options.setInput(other.data(), block);
    options.setOutput(whole.data(), count);
    return time([&] { gloo::allgather(options); });
  }
  if (name == "reduce_scatter") {
    gloo::ReduceScatterHalvingDoubling<float> halving(context, pointers, count, std::vector<int>(context->size, block));
    return time([&] { halving.run(); });
  }
  if (name == "all_to_all") {
    gloo::AlltoallOptions options(context);
    options.setInput(whole.data(), count);
    options.setOutput(other.data(), count);
    return time([&] { gloo::alltoall(options); });
  }
  throw std::invalid_argument(name);
}

int main(int argc, char** argv) {
  gloo::transport::tcp::attr attr(getenv("NODE_ADDR") ? getenv("NODE_ADDR") : "127.0.0.1");
  auto device = gloo::transport::tcp::CreateDevice(attr);
  gloo::rendezvous::FileStore store(argv[1]);
  auto context = std::make_shared<gloo::rendezvous::Context>(atoi(getenv("RANK")), atoi(getenv("WORLD_SIZE")));
  context->connectFullMesh(store, device);
  for (int arg = 2; arg + 1 < argc; arg += 2) {
    double us = measure(context, argv[arg], atol(argv[arg + 1]));
    if (!context->rank) printf("%s %s %.3f\n", argv[arg], argv[arg + 1], us), fflush(stdout);
  }
  barrier(context);
}
