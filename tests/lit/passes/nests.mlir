// RUN: primfuse-opt %s --decompose --simplify --fuse --online --target=sm_90a --split-input-file | FileCheck %s
// RUN: primfuse-opt %s --decompose --simplify --fuse --online --split --map --target=sm_90a --split-input-file > %t
// RUN: FileCheck %s --check-prefixes=MAP,GROUPS < %t
// RUN: primfuse-opt %s --decompose --simplify --fuse --online --split --map --target=sm_80 --split-input-file \
// RUN:   | FileCheck %s --check-prefixes=MAP,WARPS
// RUN: primfuse-opt %t --emit=ptx --target=sm_90a --split-input-file | FileCheck %s --check-prefix=PTX
// RUN: not primfuse-opt %t --emit=ptx --target=sm_90 --split-input-file 2>&1 | FileCheck %s --check-prefix=PORTABLE

// PTX: .target sm_90a
// PTX: fence.proxy.async
// PTX: wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16
// PORTABLE: error: `kernel.group_mma` needs sm_90a, not sm_90

// The softmax and the second product share one pass.
// CHECK-LABEL: func @written_out
// CHECK: kernel.launch
// CHECK-NOT: kernel.launch
// CHECK: kernel.inner({{.*}}depth = 64
// CHECK: kernel.state({{.*}}reducer = dot_exp, part = 1
// MAP-LABEL: func @written_out
// GROUPS: map.nest(rows = 64, columns = 64, by = warp_groups
// WARPS: map.nest(rows = 128, columns = 64, by = warps
func @written_out(%q: tensor<64x1024x64xbf16>, %k: tensor<64x64x1024xbf16, strides [65536, 1, 64]>, %v: tensor<64x1024x64xbf16>) {
  %0 = aten.bmm(%q, %k)
  %1 = aten.softmax(%0, -1)
  %2 = aten.bmm(%1, %v)
  return %2
}

// -----

// Four heads of 8 queries become 32 rows, and their columns are shared out in 32 chunks.
// MAP-LABEL: func @few_rows
// MAP-COUNT-2: kernel.launch
// MAP: domain(parallel = [64, 32], reduced = [256]
// MAP: map.nest
// MAP: domain(parallel = [2, 32, 64], reduced = [32]
func @few_rows(%q: tensor<1x8x8x64xbf16>, %k: tensor<1x2x8192x64xbf16>, %v: tensor<1x2x8192x64xbf16>) {
  %0 = primfuse.attention(%q, %k, %v, none, false, none, true)
  return %0
}
