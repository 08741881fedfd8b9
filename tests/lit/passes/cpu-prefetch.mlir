// RUN: primfuse-opt %s --fuse --schedule --target=cpu --split-input-file | FileCheck %s

// The pass that works on a cached row fetches the next one.
// CHECK-LABEL: func @large_rows
// CHECK: kernel.load(%[[X:[0-9]+]],
// CHECK: prims.max
// CHECK: kernel.prefetch(%[[X]],
// CHECK: prims.exp
func @large_rows(%x: tensor<4096x1024xf32, contiguous>) {
  %max = prims.reduce(%x, kind = max, dims = [1]) : tensor<4096xf32>
  %wide = prims.broadcast(%max, dims = [0]) : tensor<4096x1024xf32>
  %gap = prims.sub(%x, %wide) : tensor<4096x1024xf32>
  %exp = prims.exp(%gap) : tensor<4096x1024xf32>
  %result = prims.materialize(%exp) : tensor<4096x1024xf32, contiguous>
  return %result
}

// -----

// CHECK-LABEL: func @small
// CHECK: kernel @
// CHECK-NOT: kernel.prefetch
func @small(%x: tensor<64x1024xf32, contiguous>) {
  %exp = prims.exp(%x) : tensor<64x1024xf32>
  %result = prims.materialize(%exp) : tensor<64x1024xf32, contiguous>
  return %result
}
