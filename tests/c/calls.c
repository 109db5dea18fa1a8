// Every call gives the right result, both blocking and started.

#include "check.h"

static allhands_group *world;
static int rank;
// NULL while calls block.
static allhands_work **work;
static const allhands_buffer nothing;

#define RUN(function, ...) (OK(function(world, __VA_ARGS__, work)), work ? OK(allhands_wait(*work, NULL)) : (void)0)

static void reductions(void) {
  int32_t in[] = {rank + 1, 6 >> rank}, out[2], other[] = {rank};
  const int32_t results[][3] = {
      {ALLHANDS_SUM, 6, 10}, {ALLHANDS_PRODUCT, 6, 18}, {ALLHANDS_MIN, 1, 1},    {ALLHANDS_MAX, 3, 6},
      {ALLHANDS_AVG, 2, 3},  {ALLHANDS_BIT_AND, 0, 0},  {ALLHANDS_BIT_OR, 3, 7}, {ALLHANDS_BIT_XOR, 0, 4},
  };
  for (size_t i = 0; i < COUNT(results); ++i) {
    RUN(allhands_all_reduce, INTS(in), INTS(out), results[i][0]);
    HOLDS(out, results[i][1], results[i][2]);
  }
  RUN(allhands_reduce, INTS(in), rank == 1 ? INTS(out) : nothing, ALLHANDS_SUM, 1);
  HOLDS(out, rank == 1 ? 6 : 0, rank == 1 ? 10 : 4);
  RUN(allhands_scan, INTS(in), ALLHANDS_SUM);
  HOLDS(in, (rank + 1) * (rank + 2) / 2);
  const allhands_buffer both[] = {INTS(in), INTS(other)};
  RUN(allhands_all_reduce_coalesced, both, 2, ALLHANDS_MAX);
  HOLDS(in, 6, 10);
  HOLDS(other, 2);
}

// The library's name for a type is in its refusal of an output that is too short.
static void dtypes(void) {
  const char *names[] = {"f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"};
  const allhands_dtype dtypes[] = {ALLHANDS_F16, ALLHANDS_BF16, ALLHANDS_F32, ALLHANDS_F64, ALLHANDS_I8,  ALLHANDS_I16,
                                   ALLHANDS_I32, ALLHANDS_I64,  ALLHANDS_U8,  ALLHANDS_U16, ALLHANDS_U32, ALLHANDS_U64};
  for (size_t i = 0; i < COUNT(dtypes); ++i) {
    char in[8], out[8], text[32];
    snprintf(text, sizeof text, "1 x %s", names[i]);
    REFUSED(allhands_all_gather(world, allhands_host(in, 1, dtypes[i]), allhands_host(out, 1, dtypes[i]), NULL, work),
            text);
  }
}

static void blocks(void) {
  int32_t one[] = {rank}, three[3], mine[] = {10 * rank, 10 * rank + 1, 10 * rank + 2};
  RUN(allhands_all_gather, INTS(one), INTS(three), NULL);
  HOLDS(three, 0, 1, 2);
  RUN(allhands_all_to_all, INTS(mine), INTS(three), NULL, NULL);
  HOLDS(three, rank, 10 + rank, 20 + rank);
  RUN(allhands_reduce_scatter, INTS(mine), INTS(one), NULL, ALLHANDS_SUM);
  HOLDS(one, 30 + 3 * rank);
  RUN(allhands_gather, INTS(one), rank == 2 ? INTS(three) : nothing, NULL, 2);
  if (rank == 2) HOLDS(three, 30, 33, 36);
  RUN(allhands_scatter, rank == 1 ? INTS(mine) : nothing, INTS(one), NULL, 1);
  HOLDS(one, 10 + rank);
  RUN(allhands_broadcast, INTS(mine), 2);
  HOLDS(mine, 20, 21, 22);
}

static void uneven_blocks(void) {
  const size_t counts[] = {0, 1, 2}, own_counts[] = {(size_t)rank, (size_t)rank, (size_t)rank};
  // Only the root may read its list, which the address sanitiser enforces.
  const size_t *on_root = rank == 0 ? counts : counts + 3;
  int32_t own[] = {10 * rank, 10 * rank + 1}, three[3], all[6], mine[] = {rank, rank + 1, rank + 2};
  const allhands_buffer block = allhands_host(own, counts[rank], ALLHANDS_I32);
  RUN(allhands_all_gather, block, INTS(three), counts);
  HOLDS(three, 10, 20, 21);
  RUN(allhands_reduce_scatter, INTS(mine), block, counts, ALLHANDS_SUM);
  RUN(allhands_gather, block, INTS(three), on_root, 0);
  if (rank == 0) HOLDS(three, 3, 6, 9);
  RUN(allhands_scatter, INTS(mine), block, on_root, 0);
  if (rank == 2) HOLDS(own, 1, 2);
  RUN(allhands_all_to_all, INTS(mine), allhands_host(all, 3 * counts[rank], ALLHANDS_I32), counts, own_counts);
  if (rank == 2) HOLDS(all, 1, 2, 2, 3, 3, 4);
}

// Appends each right number to the left one as a decimal digit, which is associative for numbers that know their scale.
static void append(void *left, const void *right, size_t count, void *context) {
  const size_t words = *(const size_t *)context;
  for (size_t i = 0; i < count * words; i += words) {
    int32_t *number = (int32_t *)left + i;
    const int32_t *next = (const int32_t *)right + i;
    number[0] = number[0] * next[words - 1] + next[0];
    number[words - 1] *= next[words - 1];
  }
}

// Items are of a size that does not divide a tile, or are larger than one.
static void custom(size_t words, size_t items) {
  allhands_op op;
  OK(allhands_op_create(append, &words, words * sizeof(int32_t), false, &op));
  int32_t *in = calloc(items * words, sizeof *in), *out = calloc(items * words, sizeof *out);
  for (size_t i = 0; i < items; ++i) in[i * words] = rank + 1, in[(i + 1) * words - 1] = 10;
  const size_t counts[] = {words, 0, (items - 1) * words}, broken[] = {1, words - 1, counts[2]};
  const allhands_buffer input = allhands_host(in, items * words, ALLHANDS_I32);
  const allhands_buffer output = allhands_host(out, counts[rank], ALLHANDS_I32);
  REFUSED(allhands_reduce_scatter(world, input, output, broken, op, work), "`counts` does not divide");
  REFUSED(allhands_scan(world, allhands_host(in, words + 1, ALLHANDS_I32), op, work), "`buffer` does not divide");
  RUN(allhands_reduce_scatter, input, output, counts, op);
  for (size_t i = 0; i < counts[rank]; i += words) EXPECT(out[i] == 123);
  RUN(allhands_all_reduce, input, input, op);
  for (size_t i = 0; i < items; ++i) EXPECT(in[i * words] == 123);
  OK(allhands_op_free(op));
  REFUSED(allhands_scan(world, input, op, work), "is no op");
  free(in), free(out);
}

static void messages(void) {
  const int next = (rank + 1) % 3, before = (rank + 2) % 3;
  int32_t sent[] = {rank, 7}, got[] = {-1, -1, -1};
  allhands_received received = {-1, 0};
  allhands_work *other;
  if (work) {
    OK(allhands_receive(world, INTS(got), ALLHANDS_ANY_RANK, UINT64_MAX, NULL, &other));
    EXPECT(!allhands_is_done(other));
    OK(allhands_barrier(world, work));
    OK(allhands_wait(*work, NULL));
    OK(allhands_send(world, INTS(sent), next, UINT64_MAX, NULL));
    while (!allhands_is_done(other)) continue;
    OK(allhands_wait(other, &received));
  } else {
    OK(allhands_send(world, INTS(sent), next, 5, &other));
    OK(allhands_receive(world, INTS(got), before, 5, &received, NULL));
    OK(allhands_wait(other, NULL));
  }
  EXPECT(received.from == before && received.count == 2);
  HOLDS(got, before, 7, -1);
}

static void subgroups(void) {
  allhands_group *part, *pair;
  OK(allhands_split(world, rank / 2, -rank, &part));
  EXPECT(allhands_size(part) == (rank < 2 ? 2 : 1) && allhands_rank(part) == (rank == 0));
  OK(allhands_close(part));
  if (rank == 1) return;
  OK(allhands_subgroup(world, (int[]){2, 0}, 2, &pair));
  int32_t value[] = {rank};
  allhands_work *outliving;
  OK(allhands_broadcast(pair, INTS(value), 0, &outliving));
  OK(allhands_close(pair));
  OK(allhands_wait(outliving, NULL));
  HOLDS(value, 2);
}

int main(void) {
  OK(allhands_from_env(NULL, &world));
  rank = allhands_rank(world);
  EXPECT(allhands_size(world) == 3);
  allhands_work *started;
  for (int pass = 0; pass < 2; ++pass, work = &started) {
    reductions(), dtypes(), blocks(), uneven_blocks(), custom(3, 50000), custom(3001, 5), messages();
  }
  subgroups();
  OK(allhands_close(world));
}
