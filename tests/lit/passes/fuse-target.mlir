// A column sum moves into the row kernel, with as many bins as the target holds rows at a time. The target decides,
// not the tensors' device.
// RUN: primfuse-opt %s --decompose --fuse --target=sm_90 -o %t && FileCheck %s -DBINS=1584 < %t
// RUN: primfuse-opt %s --decompose --fuse --target=sm_80 | FileCheck %s -DBINS=1296
// RUN: primfuse-opt %s --decompose --fuse --target=cpu | FileCheck %s -DBINS=32
// CHECK: kernel.write({{.*}}combine = sum, bins = [[BINS]])

// The first release called them slots.
// RUN: sed s/bins/slots/ %t | primfuse-opt - | diff - %t

func @main(%x: tensor<65536x1024xf32>) {
  %0 = aten.softmax(%x, -1)
  %1 = aten.sum(%0, [0])
  return %0, %1
}
