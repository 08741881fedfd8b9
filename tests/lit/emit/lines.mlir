// Each op's line reaches MLIR, PTX and the machine code, which is otherwise as it would be without them.

// RUN: primfuse-opt %s --emit=mlir --target=sm_90 | FileCheck %s --check-prefix=MLIR --implicit-check-not="loc(unknown)"
// RUN: primfuse-opt %s --emit=ptx --target=sm_90 -o %t.ptx
// RUN: FileCheck %s --check-prefix=PTX --implicit-check-not=debug --input-file=%t.ptx

// RUN: %if ptxas %{ ptxas -arch=sm_90 %t.ptx -o %t.cubin && nvdisasm -g %t.cubin | FileCheck %s --check-prefix=SASS %}
// RUN: %if ptxas %{ grep -Ev '\.(loc|file)\s' %t.ptx > %t.bare.ptx && ptxas -arch=sm_90 %t.bare.ptx -o %t.bare.cubin %}
// RUN: %if ptxas %{ cuobjdump -sass %t.cubin > %t.sass && cuobjdump -sass %t.bare.cubin | diff - %t.sass %}

func @main(%x: tensor<32xf32, cuda:0, contiguous>) {
  %0 = kernel.alloc() : tensor<32xf32, cuda:0, contiguous>
  kernel.launch(%0, %x, members = [[@k]])
  return %0
}

kernel @k(%y: ptr<f32>, %x: ptr<f32>) grid(blocks = 1, threads = 32, cluster = 1) {
  %i = kernel.thread_id() : i32

  // MLIR: llvm.load {{.*}} loc("{{.*}}lines.mlir":[[#@LINE+4]]:8)
  // PTX: .loc 1 [[#@LINE+3]] 8
  // PTX-NOT: .loc
  // PTX: ld.global
  %v = kernel.load(%x, %i, align = 4) : f32

  // Legalising makes several ops of this one.
  // MLIR: arith.mulf {{.*}} loc("{{.*}}lines.mlir":[[#@LINE+7]]:8)
  // MLIR: ex2.approx{{.*}} loc("{{.*}}lines.mlir":[[#@LINE+6]]:8)
  // PTX: .loc 1 [[#@LINE+5]] 8
  // PTX-NEXT: mul.rn
  // PTX-NEXT: ex2.approx
  // SASS: lines.mlir", line [[#@LINE+2]]
  // SASS: MUFU.EX2
  %e = prims.exp(%v, approx = true) : f32

  // What is inlined from libdevice has the line of its call.
  // MLIR: llvm.call @__nv_atanf{{.*}} loc("{{.*}}lines.mlir":[[#@LINE+2]]:8)
  // PTX: .loc 1 [[#@LINE+1]] 8
  %a = prims.atan(%e) : f32

  // PTX: .loc 1 [[#@LINE+3]] 3
  // PTX-NOT: .loc
  // PTX: st.global
  kernel.store(%y, %i, %a, align = 4)
}

// PTX: .file 1 "{{.*}}lines.mlir"
