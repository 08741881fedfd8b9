// RUN: primfuse-opt %s --decompose --simplify --fuse --schedule --target=x86-64-v3 --split-input-file | FileCheck %s

// Each part's formula runs under a branch of its own.
// CHECK-LABEL: func @parts
// CHECK: kernel.if
// CHECK: prims.{{tanh|sin}}
// CHECK: kernel.if
// CHECK: prims.{{tanh|sin}}
func @parts(%a: tensor<700x256xf32>, %b: tensor<500x256xf32>) {
  %0 = aten.tanh(%a)
  %1 = aten.sin(%b)
  %2 = aten.cat([%0, %1], 0)
  return %2
}

// -----

// An activation is stored, and not computed again for each tap.
// CHECK-LABEL: func @taps
// CHECK: kernel.launch{{.*}}@fused_tanh_then_fused_div_add
// CHECK: kernel.shared
// CHECK: prims.tanh
// CHECK-NOT: prims.tanh
func @taps(%x: tensor<8x64x56x56xf32>) {
  %0 = aten.tanh(%x)
  %1 = aten.avg_pool2d(%0, [3, 3], [1, 1], [1, 1])
  return %1
}

// -----

// The passes down a strip of columns share an activation.
// CHECK-LABEL: func @columns
// CHECK: kernel.shared
// CHECK: prims.tanh
// CHECK: prims.exp
// CHECK-NOT: prims.tanh
func @columns(%x: tensor<8x49x64xf32>) {
  %0 = aten.tanh(%x)
  %1 = aten.softmax(%0, 1)
  return %1
}

// -----

// An uneven enlargement stores what it has made of each line, and makes whole lines of that.
// CHECK-LABEL: func @enlarged
// CHECK: kernel.shared
// CHECK: kernel.look_up
func @enlarged(%x: tensor<4x64x64x64xf32>) {
  %0 = aten.upsample_bilinear2d(%x, [128, 128], true)
  return %0
}
