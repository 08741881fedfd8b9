// RUN: not primfuse-opt %s --split-input-file --verify-diagnostics 2>&1 | FileCheck %s

// CHECK: :[[@LINE+1]]:{{.*}} error: the expected error "anything" was not produced
func @main() { // expected-error {{anything}}
}

// -----

// CHECK: :[[@LINE+2]]:10: error: %x is not defined
func @main() {
  return %x
}
