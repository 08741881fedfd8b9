/* The runtime of primfuse, for C. Generated from c/src/lib.rs: run `PRIMFUSE_BLESS=1 cargo test -p primfuse-c`. */

#ifndef PFX_H
#define PFX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The device that is no GPU. Those are numbered from 0.
#define PFX_CPU -1

// An extent that may differ from call to call.
#define PFX_DYNAMIC -1

// A program for inputs of given types. It may be run any number of times, and may outlive the program's handle.
typedef struct PfxCall PfxCall;

// A saved program on one device. Any number of threads may use it at once.
typedef struct PfxProgram PfxProgram;

// The type of a row-major tensor.
typedef struct PfxType {
  // The name of its element type, such as "f32", "bf16" or "i64".
  const char *dtype;
  // The number of its axes.
  size_t rank;
  // The extent of each.
  const int64_t *shape;
} PfxType;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last call failed that returned null or false. The text lasts until its next failure.
const char *pfx_last_error(void);

// Reads a .pfx file, and brings it to `PFX_CPU` or to the GPU with this number.
//
// # Safety
//
// `path` must be a C string. The file holds machine code: trust it as you would a shared library.
struct PfxProgram *pfx_load(const char *path, int32_t device);

// A program with the same code and weights, and a copy of the state.
//
// # Safety
//
// `program` must not have been freed.
struct PfxProgram *pfx_fork(const struct PfxProgram *program);

// Returns the state to what was exported.
//
// # Safety
//
// `program` must not have been freed.
bool pfx_reset(const struct PfxProgram *program);

// Frees a program. Null is ignored.
//
// # Safety
//
// `program` must not be in use, nor be used again.
void pfx_free(struct PfxProgram *program);

// Its inputs, ranges, outputs, state, targets and sizes, for people. The text lasts as long as the program.
//
// # Safety
//
// `program` must not have been freed.
const char *pfx_describe(const struct PfxProgram *program);

// The number of its inputs, of which a seed is the last.
//
// # Safety
//
// `program` must not have been freed.
size_t pfx_input_count(const struct PfxProgram *program);

// The number of its outputs.
//
// # Safety
//
// `program` must not have been freed.
size_t pfx_output_count(const struct PfxProgram *program);

// The type of an input, whose extents may be `PFX_DYNAMIC`. It lasts as long as the program.
//
// # Safety
//
// `program` must not have been freed.
const struct PfxType *pfx_input(const struct PfxProgram *program, size_t position);

// Checks the types of the inputs, and works out everything that depends on them.
//
// # Safety
//
// `program` must not have been freed, and `inputs` must hold `count` types.
struct PfxCall *pfx_prepare(const struct PfxProgram *program, const struct PfxType *inputs, size_t count);

// The type of an output, for which the caller provides the memory. It lasts as long as the call.
//
// # Safety
//
// `call` must not have been freed.
const struct PfxType *pfx_output(const struct PfxCall *call, size_t position);

// Runs on the tensors at these addresses, and advances the program's state. On a GPU this queues the work on `stream`,
// which may be null, and each address must be a multiple of 16.
//
// # Safety
//
// There must be an address for each input and output, of a tensor of its type on the program's device, which stays
// valid until the work is done. An output must overlap nothing else. `stream` must be of the GPU's primary context.
bool pfx_run(const struct PfxCall *call, const void *const *inputs, void *const *outputs, void *stream);

// Frees a call. Null is ignored.
//
// # Safety
//
// `call` must not be in use, nor be used again.
void pfx_free_call(struct PfxCall *call);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PFX_H */
