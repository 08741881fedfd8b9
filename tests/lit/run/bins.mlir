// Sums of each batch and of all rows, in bins. Those for a CPU are few, so the simulator can run a GPU's schedule of them.
// RUN: primfuse-opt %s --decompose --fuse --target=cpu -o %t.mlir && FileCheck %s < %t.mlir
// RUN: primfuse-run %s --device=reference --output %t.reference.safetensors
// RUN: primfuse-run %t.mlir --device=sim --output %t.sim.safetensors && cmp %t.reference.safetensors %t.sim.safetensors
// RUN: primfuse-run %t.mlir --device=cpu --output %t.cpu.safetensors && cmp %t.reference.safetensors %t.cpu.safetensors
// CHECK-COUNT-2: index = 64*i0[3] + i2[64], combine = sum, bins = 10
// CHECK-COUNT-2: index = 1024*i1[5] + i2[1024], combine = sum, bins = 6

// RUN: sed '0,/bins = 10/s//bins = 9/' %t.mlir | not primfuse-opt - --schedule 2>&1 | FileCheck %s --check-prefix=UNEQUAL
// UNEQUAL: :{{[0-9]+}}:{{[0-9]+}}: {{.*}}a group's writes with bins must agree

func @main(%a: tensor<3x131x64xi32>, %b: tensor<47x5x1024xi32>) {
  %x = aten._to_copy(%a, dtype = f32)
  %0 = aten.amax(%x, [2], true)
  %1 = aten.sub(%x, %0)
  %2 = aten.sum(%1, [1])
  %3 = aten.sum(%x, [0, 1])
  %y = aten._to_copy(%b, dtype = f32)
  %4 = aten.amax(%y, [2], true)
  %5 = aten.sub(%y, %4)
  %6 = aten.sum(%5, [0])
  %7 = aten.sum(%y, [0, 1])
  return %1, %2, %3, %5, %6, %7
}
