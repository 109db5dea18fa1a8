// allhands: collective communication over TCP and shared memory, for host and CUDA buffers.
//
// Errors.  A function that can fail returns NULL on success, and otherwise an error for allhands_error_free. A null
//          pointer or another bad argument is an error of kind ALLHANDS_INVALID_ARGUMENT, and leaves the group usable.
//          After an error, the group or work that was to be returned is NULL.
// Waiting. A call whose last argument, `work`, is NULL returns when it is done. Otherwise it is started and goes on in
//          the background, and its buffers must be left alone until allhands_wait. Lists and text are copied.
// Order.   Every rank makes the same collective calls in the same order. Any thread may make a call.
// Counts.  They are in elements of a buffer's dtype. A list of counts has one for each rank, and NULL stands for equal
//          blocks. Either all ranks pass a list or none does.
//
// c/header generates this file from the Rust source.

#ifndef ALLHANDS_H
#define ALLHANDS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Keeps GCC from warning that an output is not initialised.
#if defined(__GNUC__) && __GNUC__ >= 11 && !defined(__clang__)
#define ALLHANDS_UNREAD_ __attribute__((access(none, 1)))
#else
#define ALLHANDS_UNREAD_
#endif

// In place of a receive's sender, stands for whichever rank sends.
#define ALLHANDS_ANY_RANK -1

// One rank's place among the ranks that make calls together. Each must be passed to `allhands_close` once.
typedef struct allhands_group allhands_group;

// A call in progress. Each must be passed to `allhands_wait` once, which may be after its group is closed.
typedef struct allhands_work allhands_work;

// The type of a buffer's elements. Data that is no numbers goes as `ALLHANDS_U8`.
typedef int allhands_dtype;

// Some memory of the caller's, as `allhands_host` or `allhands_cuda` describes it. An output's must be writable.
typedef struct {
  // The first element, which need not be aligned.
  const void *data;
  // The number of elements.
  size_t count;
  // Their type.
  allhands_dtype dtype;
  // Whether they are on a CUDA device. If not, the fields below are ignored.
  bool is_cuda;
  // The device's ordinal.
  int device;
  // The `cudaStream_t` whose earlier work the call must see.
  void *stream;
} allhands_buffer;

// Why a call failed. The manual's page on errors has each kind's ranks and remedy. Later versions may add kinds.
typedef int allhands_error_kind;

// An error. Only the library makes one, and later versions may add fields at its end.
typedef struct {
  // What kind of thing went wrong.
  allhands_error_kind kind;
  // Who, what and what to do, in UTF-8.
  const char *message;
  // The ranks at fault, in rising order.
  const int *ranks;
  // How many there are.
  size_t rank_count;
} allhands_error;

// How a reduction combines the ranks' elements: a built-in op, or one from `allhands_op_create`.
typedef int allhands_op;

// What a receive got.
typedef struct {
  // The sender.
  int from;
  // How many elements came. They are at the start of the buffer.
  size_t count;
} allhands_received;

// Combines each of `count` items of `right` into the item of `left` at the same place. Both are aligned and on the
// host. It may run on any thread, and must not block, throw or make calls on a group.
typedef void (*allhands_combine)(void *left, const void *right, size_t count, void *context);

// IEEE half precision.
#define ALLHANDS_F16 1

// bfloat16.
#define ALLHANDS_BF16 2

// `float`.
#define ALLHANDS_F32 3

// `double`.
#define ALLHANDS_F64 4

// `int8_t`.
#define ALLHANDS_I8 5

// `int16_t`.
#define ALLHANDS_I16 6

// `int32_t`.
#define ALLHANDS_I32 7

// `int64_t`.
#define ALLHANDS_I64 8

// `uint8_t`.
#define ALLHANDS_U8 9

// `uint16_t`.
#define ALLHANDS_U16 10

// `uint32_t`.
#define ALLHANDS_U32 11

// `uint64_t`.
#define ALLHANDS_U64 12

// A kind that has no number of its own.
#define ALLHANDS_OTHER 0

// The call was refused before it began.
#define ALLHANDS_INVALID_ARGUMENT 1

// A setting is wrong, or differs between ranks.
#define ALLHANDS_SETTINGS 2

// The group could not form.
#define ALLHANDS_CONNECT 3

// A rank's process ended without closing the group, or its host went silent.
#define ALLHANDS_DIED 4

// Two live ranks cannot reach each other.
#define ALLHANDS_UNREACHABLE 5

// A rank closed the group without making this call.
#define ALLHANDS_LEFT 6

// Ranks made different calls.
#define ALLHANDS_MISMATCH 7

// Nothing happened for too long.
#define ALLHANDS_TIMEOUT 8

// A rank aborted the group.
#define ALLHANDS_ABORTED 9

// A rank met a bug in Rust code.
#define ALLHANDS_PANICKED 10

// CUDA is missing or failed.
#define ALLHANDS_DEVICE 11

// The system refused a resource, such as a descriptor or a thread.
#define ALLHANDS_SYSTEM 12

// This rank has closed the group.
#define ALLHANDS_CLOSED 13

// The group belongs to the process from which this one was forked.
#define ALLHANDS_FORKED 14

// The sum. Integers wrap.
#define ALLHANDS_SUM 1

// The product.
#define ALLHANDS_PRODUCT 2

// The least. NaN wins.
#define ALLHANDS_MIN 3

// The greatest. NaN wins.
#define ALLHANDS_MAX 4

// The mean, which for integers is truncated.
#define ALLHANDS_AVG 5

// Bitwise and, of integers only.
#define ALLHANDS_BIT_AND 6

// Bitwise or, of integers only.
#define ALLHANDS_BIT_OR 7

// Bitwise exclusive or, of integers only.
#define ALLHANDS_BIT_XOR 8

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Describes memory of the host.
ALLHANDS_UNREAD_ allhands_buffer allhands_host(const void *data, size_t count, allhands_dtype dtype);

// Describes memory in a CUDA device's primary context, which is the one that the CUDA runtime uses.
allhands_buffer allhands_cuda(const void *data, size_t count, allhands_dtype dtype, int device, void *stream);

// Fills `output` on every rank with the reduction of all ranks' `input`, which may be the same memory.
allhands_error *allhands_all_reduce(const allhands_group *group,
                                    allhands_buffer input,
                                    allhands_buffer output,
                                    allhands_op op,
                                    allhands_work **work);

// Allreduces each of `count` `buffers` in place, in one pass. They must have one dtype and one device.
allhands_error *allhands_all_reduce_coalesced(const allhands_group *group,
                                              const allhands_buffer *buffers,
                                              size_t count,
                                              allhands_op op,
                                              allhands_work **work);

// Copies the `buffer` of `root` to every other rank's.
allhands_error *allhands_broadcast(const allhands_group *group, allhands_buffer buffer, int root, allhands_work **work);

// As `allhands_all_reduce`, but only `root` has an `output`.
allhands_error *allhands_reduce(const allhands_group *group,
                                allhands_buffer input,
                                allhands_buffer output,
                                allhands_op op,
                                int root,
                                allhands_work **work);

// Replaces `buffer` on rank r with the reduction of the buffers of ranks 0 to r.
allhands_error *allhands_scan(const allhands_group *group,
                              allhands_buffer buffer,
                              allhands_op op,
                              allhands_work **work);

// Fills `output` on every rank with all ranks' `input`, in rank order. Rank r gives `counts[r]` elements. `input` may
// be this rank's block of `output`.
allhands_error *allhands_all_gather(const allhands_group *group,
                                    allhands_buffer input,
                                    allhands_buffer output,
                                    const size_t *counts,
                                    allhands_work **work);

// Reduces all ranks' `input`, and leaves block r of the result, of `counts[r]` elements, in the `output` of rank r.
// `output` may be this rank's block of `input`.
allhands_error *allhands_reduce_scatter(const allhands_group *group,
                                        allhands_buffer input,
                                        allhands_buffer output,
                                        const size_t *counts,
                                        allhands_op op,
                                        allhands_work **work);

// As `allhands_all_gather`, but only `root` has an `output` and reads the `counts`.
allhands_error *allhands_gather(const allhands_group *group,
                                allhands_buffer input,
                                allhands_buffer output,
                                const size_t *counts,
                                int root,
                                allhands_work **work);

// Copies block r of `input`, of `counts[r]` elements, to the `output` of rank r. Only `root` has an `input` and reads
// the `counts`.
allhands_error *allhands_scatter(const allhands_group *group,
                                 allhands_buffer input,
                                 allhands_buffer output,
                                 const size_t *counts,
                                 int root,
                                 allhands_work **work);

// Copies block r of the `input` of rank s to block s of the `output` of rank r. This rank sends `input_counts[r]`
// elements to rank r, and receives `output_counts[r]` from it.
allhands_error *allhands_all_to_all(const allhands_group *group,
                                    allhands_buffer input,
                                    allhands_buffer output,
                                    const size_t *input_counts,
                                    const size_t *output_counts,
                                    allhands_work **work);

// Ends once every rank has called it.
allhands_error *allhands_barrier(const allhands_group *group, allhands_work **work);

// Frees an error with its message and ranks. NULL is ignored.
void allhands_error_free(allhands_error *error);

// Joins the job that a launcher started this process in: `allhands run`, torchrun, mpirun, srun or Kubernetes.
//
// `settings` is NULL, or a list of texts such as "timeout=90s" that ends with NULL. Each overrides the variable of its
// name, here `ALLHANDS_TIMEOUT`.
allhands_error *allhands_from_env(const char *const *settings, allhands_group **group);

// Joins as `rank` of `size`, and returns when all ranks have. They meet at `address`, a "host:port" of rank 0's, or,
// if that is NULL, in the store that the `store` setting names.
allhands_error *allhands_connect(int rank,
                                 int size,
                                 const char *address,
                                 const char *const *settings,
                                 allhands_group **group);

// This rank, from 0. It is -1 for NULL.
int allhands_rank(const allhands_group *group);

// The number of ranks. It is -1 for NULL.
int allhands_size(const allhands_group *group);

// Forms a group of `count` `ranks`, which are numbered in it in the order given. Only they call this, all with the same
// list. It also works on a group that has failed.
allhands_error *allhands_subgroup(const allhands_group *group,
                                  const int *ranks,
                                  size_t count,
                                  allhands_group **subgroup);

// Forms a group of the ranks that pass the same `colour`, ordered by `key` and then by rank. Every rank calls this.
allhands_error *allhands_split(const allhands_group *group, int colour, int key, allhands_group **subgroup);

// Lists the ranks that are not known to have died or left, for `allhands_subgroup`. `ranks` needs room for all.
allhands_error *allhands_survivors(const allhands_group *group, int *ranks, size_t *count);

// Fails every current and later call on the group, on all ranks, with an error that gives `reason`. It does not wait.
allhands_error *allhands_abort(const allhands_group *group, const char *reason);

// Finishes the calls that were started, waits until peers have all that this rank sent, and frees `group` even if
// that failed. No other thread may be using it.
allhands_error *allhands_close(allhands_group *group);

// Sends `buffer` to rank `to`. It may wait for the receive. Messages from one rank with one tag keep their order.
allhands_error *allhands_send(const allhands_group *group,
                              allhands_buffer buffer,
                              int to,
                              uint64_t tag,
                              allhands_work **work);

// Receives a message with `tag` into `buffer`, which must have its dtype and at least its count. `received` may be
// NULL. It is filled only if `work` is NULL; otherwise pass it to `allhands_wait`.
allhands_error *allhands_receive(const allhands_group *group,
                                 allhands_buffer buffer,
                                 int from,
                                 uint64_t tag,
                                 allhands_received *received,
                                 allhands_work **work);

// Makes an op of an associative function on items of `item_bytes`. Buffers and blocks that it reduces may have any
// dtype, and must hold whole items. If it is not commutative, `left` always has the lower ranks, which is slower.
allhands_error *allhands_op_create(allhands_combine combine,
                                   void *context,
                                   size_t item_bytes,
                                   bool is_commutative,
                                   allhands_op *op);

// Frees an op from `allhands_op_create`. Calls that were started with it go on, and still need its context.
allhands_error *allhands_op_free(allhands_op op);

// Whether `allhands_wait` would return at once.
bool allhands_is_done(const allhands_work *work);

// Waits for a call to end, and frees `work` even if it failed. A receive fills `received`, unless that is NULL.
allhands_error *allhands_wait(allhands_work *work, allhands_received *received);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ALLHANDS_H */
