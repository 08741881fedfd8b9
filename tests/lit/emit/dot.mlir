// RUN: primfuse-opt %s --emit=dot | FileCheck %s
// RUN: primfuse-opt %s --decompose --fuse --emit=dot | FileCheck %s --check-prefix=FUSED

// CHECK: digraph "main" {
// CHECK: input0 [label="%x\ntensor<4xf32, contiguous>"
// CHECK: op0 [label="aten.exp
// CHECK: input0 -> op0;
// CHECK: op0 -> output0;

// FUSED: [label="kernel.launch\n1 x @
func @main(%x: tensor<4xf32>) {
  %0 = aten.exp(%x)
  return %0
}
