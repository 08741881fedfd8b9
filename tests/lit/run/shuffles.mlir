// An index that would keep doubling is computed once and named, also where a guard lets it leave its range.
// RUN: primfuse-opt %s --decompose --fuse | FileCheck %s
// RUN: primfuse-run %s --check --device=cpu
// RUN: primfuse-run %s --check --device=sim

// CHECK: kernel.index(
// CHECK: kernel.read({{.*}}v0[
func @main(%0: tensor<6x35xf32>) {
  %1 = aten.t(%0)
  %2 = aten.reshape(%1, [6, 35])
  %3 = aten.t(%2)
  %4 = aten.reshape(%3, [6, 35])
  %5 = aten.t(%4)
  %6 = aten.reshape(%5, [6, 35])
  %7 = aten.t(%6)
  %8 = aten.reshape(%7, [6, 35])
  %9 = aten.t(%8)
  %10 = aten.reshape(%9, [6, 35])
  %11 = aten.t(%10)
  %12 = aten.reshape(%11, [6, 35])
  %13 = aten.t(%12)
  %14 = aten.reshape(%13, [6, 35])
  %15 = aten.t(%14)
  %16 = aten.reshape(%15, [6, 35])
  %17 = aten.t(%16)
  %18 = aten.reshape(%17, [6, 35])
  %19 = aten.t(%18)
  %20 = aten.reshape(%19, [6, 35])
  %21 = aten.constant_pad_nd(%20, [1, 2, 2, 1], 7)
  return %20, %21
}
