// RUN: primfuse-opt %s --split-input-file --decompose --fuse | FileCheck %s

// The activation goes where the product was.
// CHECK-LABEL: func @dead_operand
// CHECK: [[PRODUCT:%.*]] = aten.mm
// CHECK-NEXT: kernel.launch([[PRODUCT]], members
func @dead_operand(%x: tensor<64x64xf32>) {
  %0 = aten.mm(%x, %x)
  %1 = aten.relu(%0)
  %2 = aten.mm(%1, %x)
  return %2
}

// -----

// CHECK-LABEL: func @returned_result
// CHECK: kernel.alloc
func @returned_result(%x: tensor<64x64xf32>) {
  %0 = aten.mm(%x, %x)
  %1 = aten.relu(%0)
  return %1
}

// -----

// CHECK-LABEL: func @operand_needed_later
// CHECK: kernel.alloc
func @operand_needed_later(%x: tensor<64x64xf32>) {
  %0 = aten.mm(%x, %x)
  %1 = aten.relu(%0)
  %2 = aten.mm(%0, %1)
  return %2
}

// -----

// CHECK-LABEL: func @operand_read_elsewhere
// CHECK: kernel.alloc
func @operand_read_elsewhere(%x: tensor<64x64xf32>) {
  %0 = aten.mm(%x, %x)
  %1 = aten.t(%0)
  %2 = aten.add(%0, %1)
  %3 = aten.mm(%2, %x)
  return %3
}

// -----

// An unknown op may return memory that it keeps.
// CHECK-LABEL: func @operand_of_unknown_origin
// CHECK: kernel.alloc
func @operand_of_unknown_origin(%x: tensor<64x64xf32>) {
  %0 = mine.cached(%x) : tensor<64x64xf32, contiguous>
  %1 = aten.relu(%0)
  %2 = aten.mm(%1, %x)
  return %2
}
