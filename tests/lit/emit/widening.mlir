// Weights of 8 and 4 bits reach the tensor cores in few instructions, none of them a conversion.
// REQUIRES: ptxas, numpy
// RUN: split-file %s %t
// DEFINE: %{case} =
// DEFINE: %{limit} =
// DEFINE: %{dtype} =
// DEFINE: %{count} = for sm in sm_80 sm_90; do \
// DEFINE:   primfuse-opt %t/%{case} --emit=ptx --target=$sm -o %t.ptx && ptxas -arch=$sm %t.ptx -o %t.cubin && \
// DEFINE:   nvdisasm -c %t.cubin > %t.sass && not grep -E 'I2F|F2F' %t.sass && \
// DEFINE:   test $(grep -E '^ +/\*[0-9a-f]+\*/' %t.sass | grep -vc NOP) -le %{limit} || exit 1; done

// A GPU gives the simulator's bits, for every byte.
// DEFINE: %{run} = primfuse-run %t/%{case} --input w=%t.npy
// DEFINE: %{compare} = python -c "import numpy; numpy.save('%t.npy', numpy.arange(1024).astype('%{dtype}'))" && \
// DEFINE:   %{run} --device=sim --output %t.sim.safetensors && \
// DEFINE:   %{run} --device=cuda --output %t.gpu.safetensors && cmp %t.sim.safetensors %t.gpu.safetensors

// 32 weights a thread, at 2 instructions each, and the rest of the kernel.
// REDEFINE: %{case} = bytes
// REDEFINE: %{dtype} = int8
// REDEFINE: %{limit} = 104
// RUN: %{count}
// RUN: %if gpu %{ %{compare} %}

// 64 weights, at 2.125 each.
// REDEFINE: %{case} = nibbles
// REDEFINE: %{dtype} = uint8
// REDEFINE: %{limit} = 192
// RUN: %{count}
// RUN: %if gpu %{ %{compare} %}

//--- bytes
func @main(%w: tensor<1024xi8>, %x: tensor<1024xbf16>) {
  %y = kernel.alloc() : tensor<128xf32, contiguous>
  %z = kernel.alloc() : tensor<512xbf16, contiguous>
  kernel.launch(%w, %x, %y, %z, members = [[@bytes]])
  return %z
}

kernel @bytes(%w: ptr<i8>, %x: ptr<bf16>, %y: ptr<f32>, %z: ptr<bf16>)
    grid(blocks = 1, threads = 32, cluster = 1) {
  %thread = kernel.thread_id() : i32
  %sixteen = prims.constant(value = 16) : i32
  %row = prims.constant(value = 512) : i32
  %a_at = prims.mul(%thread, %sixteen) : i32
  %b_at = prims.add(%a_at, %row) : i32
  %a_bytes = kernel.load(%w, %a_at, align = 16) : vector<16xi8>
  %a = prims.convert(%a_bytes) : vector<16xbf16>
  %b_bytes = kernel.load(%w, %b_at, align = 16) : vector<16xi8>
  %b = prims.convert(%b_bytes) : vector<16xbf16>
  %right = kernel.load(%x, %a_at, align = 8) : vector<4xbf16>
  %sum0 = prims.constant(value = 0.0) : vector<4xf32>
  %left0 = kernel.pick(%a, %b, lanes = [0, 1, 16, 17, 2, 3, 18, 19]) : vector<8xbf16>
  %sum1 = kernel.mma(%left0, %right, %sum0) : vector<4xf32>
  %left1 = kernel.pick(%a, %b, lanes = [4, 5, 20, 21, 6, 7, 22, 23]) : vector<8xbf16>
  %sum2 = kernel.mma(%left1, %right, %sum1) : vector<4xf32>
  %left2 = kernel.pick(%a, %b, lanes = [8, 9, 24, 25, 10, 11, 26, 27]) : vector<8xbf16>
  %sum3 = kernel.mma(%left2, %right, %sum2) : vector<4xf32>
  %left3 = kernel.pick(%a, %b, lanes = [12, 13, 28, 29, 14, 15, 30, 31]) : vector<8xbf16>
  %sum4 = kernel.mma(%left3, %right, %sum3) : vector<4xf32>
  %quad = prims.constant(value = 4) : i32
  %y_at = prims.mul(%thread, %quad) : i32
  kernel.store(%y, %y_at, %sum4, align = 16)
  %lanes = prims.constant(value = 16) : i32
  %z_at = prims.mul(%thread, %lanes) : i32
  kernel.store(%z, %z_at, %a, align = 16)
}

//--- nibbles
func @main(%w: tensor<1024xu8>, %x: tensor<1024xbf16>) {
  %y = kernel.alloc() : tensor<128xf32, contiguous>
  %z = kernel.alloc() : tensor<1024xbf16, contiguous>
  kernel.launch(%w, %x, %y, %z, members = [[@nibbles]])
  return %z
}

kernel @nibbles(%w: ptr<u8>, %x: ptr<bf16>, %y: ptr<f32>, %z: ptr<bf16>)
    grid(blocks = 1, threads = 32, cluster = 1) {
  %thread = kernel.thread_id() : i32
  %sixteen = prims.constant(value = 16) : i32
  %row = prims.constant(value = 512) : i32
  %a_at = prims.mul(%thread, %sixteen) : i32
  %b_at = prims.add(%a_at, %row) : i32
  %lane = prims.iota(dim = 0) : vector<32xi32>
  %twos = prims.constant(value = 2) : vector<32xi32>
  %zeros = prims.constant(value = 0) : vector<32xi32>
  %parity = prims.rem(%lane, %twos) : vector<32xi32>
  %is_even = prims.eq(%parity, %zeros) : vector<32xbool>
  %fifteen = prims.constant(value = 15) : vector<32xu8>
  %four = prims.constant(value = 4) : vector<32xu8>
  %eight = prims.constant(value = 8.0) : vector<32xf32>
  %a_bytes = kernel.load(%w, %a_at, align = 16) : vector<16xu8>
  %a_twice = kernel.pick(%a_bytes,
    lanes = [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 8, 9, 9, 10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 15, 15]) : vector<32xu8>
  %a_low = prims.and(%a_twice, %fifteen) : vector<32xu8>
  %a_high = prims.shr(%a_twice, %four) : vector<32xu8>
  %a_code = prims.select(%is_even, %a_low, %a_high) : vector<32xu8>
  %a0 = prims.convert(%a_code) : vector<32xbf16>
  %a1 = prims.convert(%a0) : vector<32xf32>
  %a2 = prims.sub(%a1, %eight) : vector<32xf32>
  %a3 = prims.convert(%a2) : vector<32xbf16>
  %a4 = prims.convert(%a3) : vector<32xf32>
  %a_scale = kernel.load(%x, %a_at, align = 2) : bf16
  %a_wide = prims.convert(%a_scale) : f32
  %a_scales = kernel.pick(%a_wide,
    lanes = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]) : vector<32xf32>
  %a5 = prims.mul(%a4, %a_scales) : vector<32xf32>
  %a = prims.convert(%a5) : vector<32xbf16>
  %b_bytes = kernel.load(%w, %b_at, align = 16) : vector<16xu8>
  %b_twice = kernel.pick(%b_bytes,
    lanes = [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 8, 9, 9, 10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 15, 15]) : vector<32xu8>
  %b_low = prims.and(%b_twice, %fifteen) : vector<32xu8>
  %b_high = prims.shr(%b_twice, %four) : vector<32xu8>
  %b_code = prims.select(%is_even, %b_low, %b_high) : vector<32xu8>
  %b0 = prims.convert(%b_code) : vector<32xbf16>
  %b1 = prims.convert(%b0) : vector<32xf32>
  %b2 = prims.sub(%b1, %eight) : vector<32xf32>
  %b3 = prims.convert(%b2) : vector<32xbf16>
  %b4 = prims.convert(%b3) : vector<32xf32>
  %b_scale = kernel.load(%x, %b_at, align = 2) : bf16
  %b_wide = prims.convert(%b_scale) : f32
  %b_scales = kernel.pick(%b_wide,
    lanes = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]) : vector<32xf32>
  %b5 = prims.mul(%b4, %b_scales) : vector<32xf32>
  %b = prims.convert(%b5) : vector<32xbf16>
  %right = kernel.load(%x, %a_at, align = 8) : vector<4xbf16>
  %sum0 = prims.constant(value = 0.0) : vector<4xf32>
  %left0 = kernel.pick(%a, %b, lanes = [0, 1, 32, 33, 2, 3, 34, 35]) : vector<8xbf16>
  %sum1 = kernel.mma(%left0, %right, %sum0) : vector<4xf32>
  %left1 = kernel.pick(%a, %b, lanes = [4, 5, 36, 37, 6, 7, 38, 39]) : vector<8xbf16>
  %sum2 = kernel.mma(%left1, %right, %sum1) : vector<4xf32>
  %left2 = kernel.pick(%a, %b, lanes = [8, 9, 40, 41, 10, 11, 42, 43]) : vector<8xbf16>
  %sum3 = kernel.mma(%left2, %right, %sum2) : vector<4xf32>
  %left3 = kernel.pick(%a, %b, lanes = [12, 13, 44, 45, 14, 15, 46, 47]) : vector<8xbf16>
  %sum4 = kernel.mma(%left3, %right, %sum3) : vector<4xf32>
  %left4 = kernel.pick(%a, %b, lanes = [16, 17, 48, 49, 18, 19, 50, 51]) : vector<8xbf16>
  %sum5 = kernel.mma(%left4, %right, %sum4) : vector<4xf32>
  %left5 = kernel.pick(%a, %b, lanes = [20, 21, 52, 53, 22, 23, 54, 55]) : vector<8xbf16>
  %sum6 = kernel.mma(%left5, %right, %sum5) : vector<4xf32>
  %left6 = kernel.pick(%a, %b, lanes = [24, 25, 56, 57, 26, 27, 58, 59]) : vector<8xbf16>
  %sum7 = kernel.mma(%left6, %right, %sum6) : vector<4xf32>
  %left7 = kernel.pick(%a, %b, lanes = [28, 29, 60, 61, 30, 31, 62, 63]) : vector<8xbf16>
  %sum8 = kernel.mma(%left7, %right, %sum7) : vector<4xf32>
  %quad = prims.constant(value = 4) : i32
  %y_at = prims.mul(%thread, %quad) : i32
  kernel.store(%y, %y_at, %sum8, align = 16)
  %lanes = prims.constant(value = 32) : i32
  %z_at = prims.mul(%thread, %lanes) : i32
  kernel.store(%z, %z_at, %a, align = 16)
}
