// A program runs from any stage, with the same result.
// RUN: primfuse-run %s --device=reference > %t
// RUN: FileCheck %s < %t
// RUN: primfuse-run %s | sed 's/, cuda:0//' | diff - %t
// RUN: primfuse-opt %s --decompose | primfuse-run - --device=cpu | diff - %t
// RUN: primfuse-opt %s --decompose --fuse | primfuse-run - --device=cpu | diff - %t
// RUN: primfuse-opt %s --decompose --fuse --schedule --target=sm_80 | primfuse-run - --device=sim | diff - %t
// CHECK: output 0: tensor<20xi64, contiguous> = [0, 1, 3, 6, 10, 15, 21, 28, 36, 45, 55, 66, 78, 91, 105, 120, ...]

// RUN: primfuse-opt %s --decompose --fuse | not primfuse-run - --check 2>&1 | FileCheck %s --check-prefix=FUSED
// FUSED: error: the prims interpreter needs a program that is not fused yet

// RUN: primfuse-run %s --device=cpu --input n=3 --bench | FileCheck %s --check-prefix=BENCH
// BENCH: = [0, 1, 3]
// BENCH: compile: {{.*}} ms
// BENCH: launches: 1
// BENCH: call: {{.*}} us

func @main[n = 20](%n: size<n>) {
  %0 = aten.arange(n)
  %1 = aten.cumsum(%0, 0)
  return %1
}
