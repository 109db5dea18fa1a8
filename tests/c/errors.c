// Bad arguments are refused, failures name their ranks, and survivors go on.

#include <signal.h>

#include "check.h"

static void unused(void *left, const void *right, size_t count, void *context) {
  (void)left, (void)right, (void)count, (void)context;
  EXPECT(false);
}

static void joining(void) {
  allhands_group *group = (allhands_group *)&group;
  const char *bad[][2] = {{"timeout=soon", "timeout: "}, {"timeuot=1s", "\"timeuot\""}, {"secret", "name=value"}};
  for (size_t i = 0; i < COUNT(bad); ++i) {
    FAILS(allhands_from_env((const char *[]){bad[i][0], NULL}, &group), ALLHANDS_SETTINGS, bad[i][1], -1);
    EXPECT(!group);
  }
  REFUSED(allhands_from_env(NULL, NULL), "NULL");
  REFUSED(allhands_connect(-1, 1, "localhost:1", NULL, &group), "`rank` is -1");
  REFUSED(allhands_connect(0, 1, "\xff", NULL, &group), "UTF-8");
  FAILS(allhands_connect(0, 1, "no port", NULL, &group), ALLHANDS_SETTINGS, "no port", -1);
}

static void arguments(allhands_group *world) {
  int32_t data[6] = {0};
  const allhands_buffer good = INTS(data), zeroed = {0};
  allhands_group *group;
  allhands_op op;
  allhands_work *work = (allhands_work *)&work;
  REFUSED(allhands_barrier(NULL, &work), "`group` is NULL");
  EXPECT(!work && allhands_is_done(work) && allhands_rank(NULL) == -1 && allhands_size(NULL) == -1);
  REFUSED(allhands_wait(work, NULL), "`work` is NULL");
  REFUSED(allhands_close(NULL), "`group` is NULL");
  REFUSED(allhands_abort(world, NULL), "`reason` is NULL");
  REFUSED(allhands_broadcast(world, zeroed, 0, NULL), "0 is no dtype");
  REFUSED(allhands_broadcast(world, allhands_host(NULL, 1, ALLHANDS_U8), 0, NULL), "cannot lie at");
  REFUSED(allhands_broadcast(world, allhands_host(data, SIZE_MAX, ALLHANDS_F64), 0, NULL), "cannot lie at");
  REFUSED(allhands_broadcast(world, allhands_cuda(data, 1, ALLHANDS_U8, -1, NULL), 0, NULL), "-1 is no device");
  REFUSED(allhands_broadcast(world, good, -2, NULL), "`root` is -2");
  REFUSED(allhands_broadcast(world, good, 3, &work), "root 3 is outside");
  REFUSED(allhands_all_reduce(world, good, good, 0, NULL), "0 is no op");
  REFUSED(allhands_all_reduce_coalesced(world, NULL, 1, ALLHANDS_SUM, NULL), "`buffers` is NULL");
  REFUSED(allhands_all_reduce_coalesced(world, &good, SIZE_MAX, ALLHANDS_SUM, NULL), "cannot have");
  REFUSED(allhands_all_to_all(world, good, good, NULL, NULL, NULL), "overlap");
  REFUSED(allhands_all_to_all(world, good, good, (size_t[]){2, 2, 2}, NULL, NULL), "only one of");
  REFUSED(allhands_all_gather(world, good, good, (size_t[]){SIZE_MAX, 1, 1}, NULL), "overflow");
  REFUSED(allhands_send(world, good, ALLHANDS_ANY_RANK, 0, NULL), "`to` is -1");
  REFUSED(allhands_receive(world, good, -2, 0, NULL, NULL), "`from` is -2");
  REFUSED(allhands_subgroup(world, NULL, 1, &group), "`ranks` is NULL");
  REFUSED(allhands_subgroup(world, (int[]){0, 0}, 2, &group), "twice");
  REFUSED(allhands_split(world, -1, 0, &group), "`colour` is -1");
  REFUSED(allhands_survivors(world, NULL, NULL), "NULL");
  REFUSED(allhands_op_create(NULL, NULL, 1, true, &op), "`combine` is NULL");
  REFUSED(allhands_op_create(unused, NULL, 0, true, &op), "`item_bytes` is 0");
  REFUSED(allhands_op_free(ALLHANDS_SUM), "no custom op");
  allhands_error_free(NULL);
  OK(allhands_barrier(world, NULL));
}

static void failures(allhands_group *world, int rank) {
  allhands_group *group;
  allhands_work *work;
  int32_t data[] = {0};
  OK(allhands_split(world, 0, 0, &group));
  OK(allhands_all_reduce(group, INTS(data), INTS(data), rank == 1 ? ALLHANDS_MAX : ALLHANDS_SUM, &work));
  FAILS(allhands_wait(work, NULL), ALLHANDS_MISMATCH, "rank 1 called all_reduce(max, 1 x i32)", -1);
  allhands_error_free(allhands_close(group));

  OK(allhands_split(world, 0, 0, &group));
  OK(allhands_barrier(world, NULL));
  if (rank == 1) OK(allhands_abort(group, "bad batch"));
  FAILS(allhands_barrier(group, NULL), ALLHANDS_ABORTED, "bad batch", 1);
  allhands_error_free(allhands_close(group));
}

// Rank 2 dies while the others write to it. Unlike Rust and Python, C leaves SIGPIPE fatal.
static void death(allhands_group *world, int rank) {
  static float large[1 << 20];
  const allhands_buffer buffer = allhands_host(large, COUNT(large), ALLHANDS_F32);
  allhands_error *error = NULL;
  for (int call = 0; !error; ++call) {
    if (rank == 2 && call == 2) _Exit(0);
    error = allhands_broadcast(world, buffer, 0, NULL);
  }
  FAILS(error, ALLHANDS_DIED, "rank 2", 2);
  int ranks[3];
  size_t count;
  allhands_group *survivors;
  OK(allhands_survivors(world, ranks, &count));
  OK(allhands_subgroup(world, ranks, count, &survivors));
  EXPECT(allhands_size(survivors) == 2);
  OK(allhands_close(survivors));
}

// The argument is a setting that names a store.
int main(int count, char **texts) {
  EXPECT(count == 2);
  signal(SIGPIPE, SIG_DFL);
  const int rank = atoi(getenv("RANK"));
  allhands_group *world;
  joining();
  OK(allhands_connect(rank, 3, NULL, (const char *[]){texts[1], "transport = tcp", NULL}, &world));
  arguments(world), failures(world, rank);
  OK(allhands_barrier(world, NULL));
  death(world, rank);
  allhands_error_free(allhands_close(world));
}
