/* Runs a program that takes one matrix of floats, and prints its first output.
 *
 *   cargo build --release -p primfuse-c
 *   cc c/examples/rows.c -I c/include -L target/release -lpfx -o rows
 *   LD_LIBRARY_PATH=target/release ./rows runtime/tests/data/version1.pfx 1 2 3 4 5 6
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pfx.h"

static void require(bool holds, const char *problem) {
  if (!holds) {
    fprintf(stderr, "rows: %s\n", problem ? problem : pfx_last_error());
    exit(1);
  }
}

static size_t elements(const PfxType *type) {
  size_t count = 1;
  for (size_t axis = 0; axis < type->rank; axis++) count *= (size_t)type->shape[axis];
  return count;
}

int main(int argc, char **argv) {
  require(argc >= 2, "usage: rows FILE.pfx NUMBER...");
  PfxProgram *program = pfx_load(argv[1], PFX_CPU);
  require(program != NULL, NULL);
  const PfxType *wanted = pfx_input(program, 0);
  require(wanted != NULL && wanted->rank == 2 && wanted->shape[1] > 0, "the input must have rows of a fixed width");

  float *numbers = (float *)calloc((size_t)argc, sizeof(float));
  for (int at = 2; at < argc; at++) numbers[at - 2] = strtof(argv[at], NULL);
  const int64_t shape[] = {(argc - 2) / wanted->shape[1], wanted->shape[1]};
  const PfxType type = {"f32", 2, shape};
  PfxCall *call = pfx_prepare(program, &type, 1);
  require(call != NULL, NULL);

  size_t count = pfx_output_count(program);
  void **outputs = (void **)calloc(count, sizeof(void *));
  for (size_t at = 0; at < count; at++) {
    require(strcmp(pfx_output(call, at)->dtype, "f32") == 0, "the outputs must be floats");
    outputs[at] = calloc(elements(pfx_output(call, at)), sizeof(float));
  }
  const void *inputs[] = {numbers};
  require(pfx_run(call, inputs, outputs, NULL), NULL);
  for (size_t at = 0; count > 0 && at < elements(pfx_output(call, 0)); at++) printf("%g\n", ((float *)outputs[0])[at]);

  for (size_t at = 0; at < count; at++) free(outputs[at]);
  free(outputs);
  free(numbers);
  pfx_free_call(call);
  pfx_free(program);
  return 0;
}
