// RUN: not env PRIMFUSE_LIBDEVICE=%t.absent primfuse-opt %s --fuse --schedule --target=sm_90 --emit=ptx 2>&1 \
// RUN:   | FileCheck %s --check-prefixes=ABSENT,ADVICE
// RUN: not env PRIMFUSE_LIBDEVICE=%s primfuse-opt %s --fuse --schedule --target=sm_90 --emit=ptx 2>&1 \
// RUN:   | FileCheck %s --check-prefixes=DAMAGED,ADVICE

// A kernel that calls nothing in it does not need it.
// RUN: sed s/prims.sin/prims.sqrt/ %s \
// RUN:   | env PRIMFUSE_LIBDEVICE=%t.absent primfuse-opt - --fuse --schedule --target=sm_90 --emit=ptx | FileCheck %s

// ABSENT: error: cannot read libdevice at {{.*}}.absent
// DAMAGED: error: cannot link libdevice
// ADVICE-SAME: pip install
// CHECK: sqrt.rn.f32
func @main(%x: tensor<1024xf32, contiguous>) {
  %0 = prims.sin(%x) : tensor<1024xf32>
  %1 = prims.materialize(%0) : tensor<1024xf32, contiguous>
  return %1
}
