// Device buffers are read behind the work on their stream. It needs only the driver, so the stand-in will do.

#include "check.h"

int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuMemAlloc_v2(void **memory, size_t bytes);
int cuMemsetD8Async(void *memory, unsigned char value, size_t bytes, void *stream);
int cuMemcpyDtoHAsync_v2(void *host, void *memory, size_t bytes, void *stream);

#define CU(call) EXPECT((call) == 0)

int main(void) {
  static uint8_t result[300000];
  allhands_group *world;
  OK(allhands_from_env(NULL, &world));
  int rank = allhands_rank(world), devices;
  void *context, *stream, *memory;
  CU(cuInit(0));
  CU(cuDeviceGetCount(&devices));
  CU(cuDevicePrimaryCtxRetain(&context, rank % devices));
  CU(cuCtxSetCurrent(context));
  CU(cuStreamCreate(&stream, 1));
  CU(cuMemAlloc_v2(&memory, sizeof result));

  CU(cuMemsetD8Async(memory, (unsigned char)(rank + 1), sizeof result, stream));
  const allhands_buffer buffer = allhands_cuda(memory, sizeof result, ALLHANDS_U8, rank % devices, stream);
  OK(allhands_all_reduce(world, buffer, buffer, ALLHANDS_SUM, NULL));
  CU(cuMemcpyDtoHAsync_v2(result, memory, sizeof result, stream));
  CU(cuStreamSynchronize(stream));
  for (size_t i = 0; i < sizeof result; ++i) EXPECT(result[i] == 6);
  OK(allhands_close(world));
}
