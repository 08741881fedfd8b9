// RUN: primfuse-opt %s --emit=ptx --target=sm_90 -o %t.ptx && FileCheck %s --input-file=%t.ptx
// RUN: %if ptxas %{ ptxas -arch=sm_90 %t.ptx -o %t.cubin && nvdisasm -c %t.cubin | FileCheck %s --check-prefix=SASS %}
// RUN: not primfuse-opt %s --emit=ptx --target=sm_80 2>&1 | FileCheck %s --check-prefix=OLD

// No load is taken to be constant, so each stays on its side of the wait.
// CHECK: ld.global.b32
// CHECK: griddepcontrol.wait;
// CHECK: griddepcontrol.launch_dependents;
// CHECK: ld.global.b32
// CHECK: st.global.b32

// SASS: LDG.E R
// SASS: ACQBULK
// SASS: LDG.E R

// OLD: error: `kernel.await` needs sm_90, not sm_80
func @main(%w: tensor<32xf32>, %x: tensor<32xf32>) {
  %y = kernel.alloc() : tensor<32xf32, contiguous>
  kernel.launch(%w, %x, %y, members = [[@scale]])
  return %y
}

kernel @scale(%w: ptr<f32>, %x: ptr<f32>, %y: ptr<f32>) grid(blocks = 1, threads = 32, cluster = 1) {
  %i = kernel.thread_id() : i32
  %weight = kernel.load(%w, %i, align = 4) : f32
  kernel.await()
  %input = kernel.load(%x, %i, align = 4) : f32
  %product = prims.mul(%weight, %input) : f32
  kernel.store(%y, %i, %product, align = 4)
}
