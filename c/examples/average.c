// Averages a vector over the ranks, in the background.
//
//   cc average.c $(pkg-config --cflags --libs allhands) -o average
//   allhands run --ranks 4 -- ./average

#include <allhands.h>
#include <stdio.h>
#include <stdlib.h>

static void check(allhands_error *error) {
  if (error) {
    fprintf(stderr, "%s\n", error->message);
    allhands_error_free(error);
    exit(1);
  }
}

int main(void) {
  allhands_group *world;
  check(allhands_from_env(NULL, &world));

  float gradients[] = {(float)allhands_rank(world), 1};
  allhands_buffer buffer = allhands_host(gradients, 2, ALLHANDS_F32);
  allhands_work *work;
  check(allhands_all_reduce(world, buffer, buffer, ALLHANDS_AVG, &work));
  // Compute something else here.
  check(allhands_wait(work, NULL));

  printf("%g %g\n", gradients[0], gradients[1]);
  check(allhands_close(world));
}
