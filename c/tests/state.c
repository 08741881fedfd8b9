/* Advances, forks and resets the program of counter.mlir, and passes bad arguments. */
#include <assert.h>
#include <string.h>

#include "pfx.h"

static float advance(const PfxProgram *program, float step) {
  const int64_t seed = 7;
  const PfxType types[] = {*pfx_input(program, 0), *pfx_input(program, 1)};
  PfxCall *call = pfx_prepare(program, types, 2);
  float total = 0, drawn = -1;
  const void *inputs[] = {&step, &seed};
  void *outputs[] = {&total, &drawn};
  assert(pfx_run(call, inputs, outputs, NULL) && drawn >= 0 && drawn < 1);
  assert(!pfx_run(call, NULL, outputs, NULL) && strcmp(pfx_last_error(), "`inputs` is null") == 0);
  pfx_free_call(call);
  return total;
}

int main(int argc, char **argv) {
  assert(argc == 2);
  PfxProgram *first = pfx_load(argv[1], PFX_CPU);
  assert(pfx_input_count(first) == 2 && strstr(pfx_describe(first), "state total: f32[1]"));
  assert(advance(first, 1) == 11 && advance(first, 2) == 13);
  PfxProgram *second = pfx_fork(first);
  assert(pfx_reset(first) && advance(first, 1) == 11);
  pfx_free(first);
  assert(advance(second, 4) == 17);

  const PfxType unknown = {"f31", 0, NULL};
  assert(!pfx_prepare(second, &unknown, 1) && strcmp(pfx_last_error(), "there is no dtype `f31`") == 0);
  assert(!pfx_input(second, 2) && !pfx_fork(NULL) && !pfx_load(argv[1], -2) && !pfx_load(NULL, PFX_CPU));
  pfx_free(second);
  pfx_free(NULL);
  return 0;
}
