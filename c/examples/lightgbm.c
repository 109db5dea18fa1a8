// Gives LightGBM its two collectives. Call lightgbm_join on the thread that trains, before making a dataset.

#include <allhands.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// From LightGBM's c_api.h and meta.h. Sizes are in bytes, and blocks lie end to end.
int LGBM_NetworkInitWithFunctions(int size, int rank, void *reduce_scatter, void *all_gather);
typedef void (*Reducer)(const char *from, char *into, int item_bytes, int32_t bytes);

static allhands_group *world;

// LightGBM's callbacks have no way to fail.
static void check(allhands_error *error) {
  if (error) {
    fprintf(stderr, "%s\n", error->message);
    exit(1);
  }
}

// Fills `counts`, and describes all blocks together.
static allhands_buffer blocks(char *data, const int32_t *lengths, int ranks, size_t *counts) {
  size_t total = 0;
  for (int rank = 0; rank < ranks; ++rank) total += counts[rank] = (size_t)lengths[rank];
  return allhands_host(data, total, ALLHANDS_U8);
}

typedef struct {
  Reducer reducer;
  int item_bytes;
} Reduction;

static void combine(void *left, const void *right, size_t count, void *context) {
  const Reduction *reduction = context;
  reduction->reducer(right, left, reduction->item_bytes, (int32_t)count * reduction->item_bytes);
}

static void reduce_scatter(char *input, int32_t input_bytes, int item_bytes, const int32_t *starts,
                           const int32_t *lengths, int ranks, char *output, int32_t room, const Reducer *reducer) {
  (void)input_bytes, (void)starts, (void)room;
  size_t counts[ranks];
  const allhands_buffer whole = blocks(input, lengths, ranks, counts);
  Reduction reduction = {*reducer, item_bytes};
  allhands_op op;
  check(allhands_op_create(combine, &reduction, (size_t)item_bytes, true, &op));
  const allhands_buffer own = allhands_host(output, counts[allhands_rank(world)], ALLHANDS_U8);
  check(allhands_reduce_scatter(world, whole, own, counts, op, NULL));
  check(allhands_op_free(op));
}

static void all_gather(char *input, int32_t input_bytes, const int32_t *starts, const int32_t *lengths, int ranks,
                       char *output, int32_t room) {
  (void)room;
  size_t counts[ranks];
  const allhands_buffer whole = blocks(output, lengths, ranks, counts);
  // The input may be the start of the output, and may overlap it only as this rank's block.
  char *own = memmove(output + starts[allhands_rank(world)], input, (size_t)input_bytes);
  check(allhands_all_gather(world, allhands_host(own, (size_t)input_bytes, ALLHANDS_U8), whole, counts, NULL));
}

// Returns 0 on success. The group is closed when the process exits.
int lightgbm_join(void) {
  check(allhands_from_env(NULL, &world));
  return LGBM_NetworkInitWithFunctions(allhands_size(world), allhands_rank(world), (void *)reduce_scatter,
                                       (void *)all_gather);
}
