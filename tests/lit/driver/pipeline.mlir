// RUN: primfuse-opt %s --schedule --fuse --simplify --decompose -o %t.flags
// RUN: primfuse-opt %s --pass-pipeline=decompose,simplify,fuse,schedule | diff - %t.flags

// Every stage parses back, so the passes may run in separate processes.
// RUN: primfuse-opt %s --decompose | primfuse-opt - --simplify | primfuse-opt - --fuse | primfuse-opt - --schedule \
// RUN:   | diff - %t.flags

// RUN: primfuse-opt %s --decompose --fuse --print-ir-after-all --timing -o /dev/null 2>&1 | FileCheck %s
// CHECK: read {{.*}} ms
// CHECK: // IR after decompose
// CHECK: prims.exp
// CHECK: fuse {{.*}} ms
// CHECK: // IR after fuse
// CHECK: kernel.launch

// RUN: not primfuse-opt %s --pass-pipeline=decompose,fuse,simplify 2>&1 | FileCheck %s --check-prefix=ORDER
// ORDER: error: cannot simplify a program that is already fused

func @main[n = 6](%x: tensor<(n)x40xf32>) {
  %0 = aten.softmax(%x, -1)
  return %0
}
