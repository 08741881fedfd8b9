// RUN: primfuse-opt %s --decompose --simplify --fuse --target=x86-64-v3 | FileCheck %s

// A scan that cannot join its user stores its rounded result, not its wider sums.
// CHECK: kernel.alloc() : tensor<16x1024x32xf32
// CHECK-NOT: kernel.alloc() : tensor<{{.*}}xf64
// CHECK: kernel.scan({{.*}}) : f64
func @main(%x: tensor<16x1024x32xf32>) {
  %0 = aten.cumsum(%x, 2)
  %1 = aten.permute(%0, [2, 1, 0])
  %2 = aten.contiguous(%1)
  %3 = aten.neg(%2)
  return %3
}
