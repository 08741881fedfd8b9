// RUN: primfuse-opt %s --schedule --target=sm_90 | FileCheck %s --check-prefix=GPU
// RUN: primfuse-opt %s --schedule --target=cpu | FileCheck %s --check-prefix=CPU

// GPU: kernel @
// GPU: kernel.load({{.*}}align = 16) : vector<4xf32>
// GPU: kernel.exchange
// GPU: kernel.store

// CPU: kernel @{{.*}} threads = 1,
// CPU: kernel.load({{.*}}align = 4) : vector<
// CPU-NOT: kernel.exchange
func @main(%x: tensor<4096x256xf32>) {
  %0 = kernel.alloc() : tensor<4096xf32, contiguous>
  kernel.launch(%x, %0, members = [[@rows]])
  return %0
}

group @rows(%0: ptr<f32>, %1: ptr<f32>) domain(parallel = [4096], reduced = [256]) {
  %2 = kernel.read(%0, index = 256*i0[4096] + i1[256]) : f32
  %3 = kernel.reduce(%2, kind = sum) : f32
  kernel.write(%1, %3, index = i0[4096], per_row = true)
}
