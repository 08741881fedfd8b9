// RUN: split-file %s %t
// RUN: for case in chain opaque empty guarded; do cat %t/$case %t/product > %t/$case.mlir; done
// DEFINE: %{overlap} = primfuse-opt --pass-pipeline=overlap --target=sm_90
// RUN: %{overlap} %t/chain.mlir | FileCheck %s --check-prefix=CHAIN
// RUN: %{overlap} %t/opaque.mlir | FileCheck %s --check-prefix=OPAQUE
// RUN: %{overlap} %t/empty.mlir | FileCheck %s --check-prefix=EMPTY
// RUN: %{overlap} %t/guarded.mlir | FileCheck %s --check-prefix=GUARDED

// The simulator accepts these awaits, and reports one that comes too late.
// RUN: %{overlap} %t/chain.mlir | primfuse-run - --device=sim
// RUN: sed 's/%%zero =/kernel.await() &/' %t/chain.mlir | not primfuse-run - --device=sim 2>&1 | FileCheck %s --check-prefix=LATE
// LATE: `kernel.load` comes before the await, and reads what the step before may still write

// Nothing changes before sm_90. Without tensor cores, a short launch awaits before its first access.
// RUN: primfuse-opt --pass-pipeline=overlap --target=sm_80 %t/chain.mlir | FileCheck %s --check-prefix=NONE
// RUN: sed 's/kernel.mma(.*)/prims.neg(%%zero)/' %t/chain.mlir | %{overlap} - | FileCheck %s --check-prefix=SHORT
// RUN: sed 's/kernel.mma(.*)/prims.neg(%%zero)/; s/blocks = 1,/blocks = 9000,/' %t/chain.mlir | %{overlap} - | FileCheck %s --check-prefix=NONE
// SHORT: kernel @product(
// SHORT-NOT: kernel.load
// SHORT: kernel.await()
// SHORT-NOT: kernel @product
// NONE: kernel @product(
// NONE-NOT: {{await|kernel @}}

//--- product
kernel @product(%w: ptr<bf16>, %x: ptr<bf16>, %y: ptr<bf16>) grid(blocks = 1, threads = 32, cluster = 1) {
  %thread = kernel.thread_id() : i32
  %eight = prims.constant(value = 8) : i32
  %i = prims.mul(%thread, %eight) : i32
  %a = kernel.load(%w, %i, align = 16) : vector<8xbf16>
  %b = kernel.load(%x, %i, align = 8) : vector<4xbf16>
  %zero = prims.constant(value = 0.0) : vector<4xf32>
  %sums = kernel.mma(%a, %b, %zero) : vector<4xf32>
  %rounded = prims.convert(%sums) : vector<4xbf16>
  %twice = kernel.pick(%rounded, lanes = [0, 1, 2, 3, 0, 1, 2, 3]) : vector<8xbf16>
  kernel.store(%y, %i, %twice, align = 16)
}

//--- chain
// CHAIN: [@product]
// CHAIN: [@product_k1]
// CHAIN: [@product_k1]
// CHAIN: [@product]
// CHAIN: [@product_k2]
// CHAIN: [@product], [@product_k1]
// CHAIN-LABEL: kernel @product(
// CHAIN: prims.mul
// CHAIN-NEXT: kernel.await
// CHAIN-LABEL: kernel @product_k1(
// CHAIN: kernel.load
// CHAIN-NEXT: kernel.await
// CHAIN-LABEL: kernel @product_k2(
// CHAIN: kernel.await
// CHAIN-NEXT: kernel.store
// CHAIN-NOT: kernel @
func @main(%w: tensor<256xbf16>, %x: tensor<256xbf16>) {
  %a = kernel.alloc() : tensor<256xbf16, contiguous>
  %b = kernel.alloc() : tensor<256xbf16, contiguous>
  %c = kernel.alloc() : tensor<256xbf16, contiguous>
  %d = kernel.alloc() : tensor<256xbf16, contiguous>
  %e = kernel.alloc() : tensor<256xbf16, contiguous>
  %f = kernel.alloc() : tensor<256xbf16, contiguous>
  // The caller's work may write anything.
  kernel.launch(%w, %x, %a, members = [[@product]])
  // The weights may be read early, and equal copies are one.
  kernel.launch(%w, %a, %b, members = [[@product]])
  kernel.launch(%w, %b, %c, members = [[@product]])
  %view = prims.as_strided(%c) : tensor<16x16xbf16, contiguous>
  kernel.launch(%view, %x, %d, members = [[@product]])
  // All but the last launch have ended.
  kernel.launch(%b, %c, %e, members = [[@product]])
  // What a launch writes itself counts too.
  kernel.launch(%a, %x, %a, %w, %e, %f, members = [[@product], [@product]])
  return %d, %f
}

//--- opaque
// OPAQUE-COUNT-5: [@product]
// OPAQUE: [@product_k1]
func @main(%w: tensor<256xbf16>, %x: tensor<256xbf16>) {
  %a = kernel.alloc() : tensor<256xbf16, contiguous>
  kernel.launch(%w, %x, %a, members = [[@product]])
  %alias = library.anything(%w) : tensor<256xbf16, contiguous>
  kernel.launch(%w, %x, %a, members = [[@product]])
  kernel.launch(%alias, %x, %a, members = [[@product]])
  kernel.launch(%w, %a, %alias, members = [[@product]])
  kernel.launch(%w, %x, %a, members = [[@product]])
  kernel.launch(%w, %x, %a, members = [[@product]])
  return %a
}

//--- empty
// The launch in between may be skipped, so the last may run beside the first.
// EMPTY: [@product]
// EMPTY: [@idle, n]
// EMPTY: [@product]
func @main[n = 4](%w: tensor<256xbf16>, %x: tensor<256xbf16>, %z: tensor<(n)xbf16>) {
  %a = kernel.alloc() : tensor<256xbf16, contiguous>
  %b = kernel.alloc() : tensor<256xbf16, contiguous>
  kernel.launch(%w, %x, %a, members = [[@product]])
  kernel.launch(%z, members = [[@idle, n]])
  kernel.launch(%a, %x, %b, members = [[@product]])
  return %b
}

kernel @idle[n = 0](%z: ptr<bf16>) grid(blocks = n, threads = 32, cluster = 1) {
}

//--- guarded
// GUARDED-LABEL: kernel @staged(
// GUARDED: kernel.barrier
// GUARDED-NEXT: kernel.await
// GUARDED-NEXT: kernel.for
func @main(%w: tensor<256xbf16>, %x: tensor<256xbf16>, %flags: tensor<32xbool>) {
  %a = kernel.alloc() : tensor<256xbf16, contiguous>
  kernel.launch(%w, %x, %a, members = [[@product]])
  kernel.launch(%flags, members = [[@staged]])
  return %a
}

kernel @staged(%flags: ptr<bool>) grid(blocks = 1, threads = 32, cluster = 1) {
  %shared = kernel.shared(elements = 32) : ptr<bool, shared>
  %thread = kernel.thread_id() : i32
  %flag = kernel.load(%flags, %thread, align = 1) : bool
  kernel.store(%shared, %thread, %flag, align = 1)
  kernel.barrier()
  kernel.for(%thread) (%i: i32) {
    %ok = kernel.load(%shared, %i, align = 1) : bool
    kernel.assert(%ok, fault = domain)
  }
}
