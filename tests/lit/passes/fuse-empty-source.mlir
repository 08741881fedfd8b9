// RUN: primfuse-opt %s --decompose --fuse | FileCheck %s

// A fault moves an index to the first row, which an empty table lacks.
// CHECK: kernel.read({{.*}}guard = [{{.*}} - 1]) : f32
func @main[n = 8](%table: tensor<(n)x4xf32, contiguous>, %rows: tensor<16xi64, contiguous>) {
  %0 = aten.index_select(%table, 0, %rows) : ?
  return %0
}
