// What the tests of the C interface share. Each program is one rank of three.

#include <allhands.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define INTS(array) allhands_host(array, COUNT(array), ALLHANDS_I32)
#define EXPECT(condition) expect(condition, __LINE__, #condition)
// The array begins with these values.
#define HOLDS(array, ...) EXPECT(!memcmp(array, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__})))
#define OK(call) ok(call, __LINE__)
// The call fails with this kind, with this in its text, and with this as its only rank unless that is negative.
#define FAILS(call, kind, text, rank) fails(call, kind, text, rank, __LINE__)
#define REFUSED(call, text) FAILS(call, ALLHANDS_INVALID_ARGUMENT, text, -1)

static inline void expect(bool holds, int line, const char *text) {
  if (!holds) {
    fprintf(stderr, "line %d: %s\n", line, text);
    _Exit(1);
  }
}

static inline void ok(allhands_error *error, int line) { expect(!error, line, error ? error->message : ""); }

static inline void fails(allhands_error *error, allhands_error_kind kind, const char *text, int rank, int line) {
  expect(error, line, "it did not fail");
  expect(error->kind == kind && strstr(error->message, text), line, error->message);
  expect(rank < 0 || (error->rank_count == 1 && error->ranks[0] == rank), line, error->message);
  allhands_error_free(error);
}
