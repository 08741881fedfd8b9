// RUN: primfuse-opt %s --decompose --simplify --split-input-file | FileCheck %s

// CHECK-LABEL: func @halved_and_doubled
// CHECK-SAME: guards[-n + 2*div(n, 2)]
// CHECK-NOT: prims.reshape
// CHECK: prims.add{{.*}} tensor<(2*div(n, 2))xf32>
func @halved_and_doubled[n = 16 from 2](%x: tensor<(n)xf32, contiguous>) {
  %0 = aten.slice(%x, 0, 0, div(n, 2))
  %1 = aten.cat([%0, %0])
  %2 = aten.add(%x, %1)
  return %2
}

// -----

// CHECK-LABEL: func @one_symbol_for_two
// CHECK-NOT: prims.reshape
// CHECK: prims.add{{.*}} tensor<(2*m)xf32>
func @one_symbol_for_two[n = 16 from 2, m = 8 from 2](%x: tensor<(n)xf32, contiguous>, %y: tensor<(m)xf32, contiguous>) {
  %0 = aten.cat([%y, %y])
  %1 = aten.add(%x, %0)
  return %1
}

// -----

// Nothing needs an even size here, so none is guarded. The input is returned as itself in any case.
// CHECK-LABEL: func @any_size
// CHECK-NOT: 2*div
// CHECK: return %x
func @any_size[n = 16 from 2](%x: tensor<(n)xf32, contiguous>) {
  %0 = aten.slice(%x, 0, 0, div(n, 2))
  %1 = aten.neg(%0)
  return %x, %1
}
