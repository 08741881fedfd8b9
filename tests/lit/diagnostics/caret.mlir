// RUN: primfuse-opt %s 2> %t; test $? -eq 1
// RUN: FileCheck %s --strict-whitespace < %t
// RUN: not primfuse-run %s 2>&1 | FileCheck %s --strict-whitespace
// RUN: not primfuse-opt - < %s 2>&1 | FileCheck %s --check-prefix=STDIN

func @main(%größe: tensor<2xf32>) {
  %0 = aten.add(%größe, %y)
}

// CHECK: caret.mlir:7:25: error: %y is not defined
// CHECK-NEXT: {{^}}  %0 = aten.add(%größe, %y)
// CHECK-NEXT: {{^}}                        ^{{$}}
// STDIN: <stdin>:7:25: error:
