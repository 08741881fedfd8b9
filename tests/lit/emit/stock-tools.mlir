// What the tool prints for a program of several kernels, LLVM's and NVIDIA's own tools accept.

// RUN: primfuse-opt %s --emit=mlir --target=sm_90 | mlir-opt | FileCheck %s --check-prefix=GPU
// GPU-COUNT-2: gpu.module

// RUN: primfuse-opt %s --emit=mlir --target=cpu | mlir-opt | FileCheck %s --check-prefix=CPU
// CPU-COUNT-2: llvm.func @primfuse

// RUN: primfuse-opt %s --emit=llvm --target=cpu | llvm-as -o /dev/null
// RUN: primfuse-opt %s --emit=llvm --target=sm_90 | llc -mcpu=sm_90 -o /dev/null
// RUN: primfuse-opt %s --emit=asm --target=cpu | llvm-mc -filetype=obj -o /dev/null

// RUN: %if ptxas %{ primfuse-opt %s --emit=ptx --target=sm_80 -o %t.ptx && ptxas -arch=sm_80 %t.ptx -o /dev/null %}
// RUN: %if ptxas %{ primfuse-opt %s --emit=ptx -o %t.ptx && ptxas -arch=sm_90 %t.ptx -o /dev/null %}

// RUN: not primfuse-opt %s --emit=ptx --target=cpu 2>&1 | FileCheck %s --check-prefix=NO-GPU
// NO-GPU: error: PTX needs a GPU target

func @main[n = 64](%table: tensor<100x512xbf16>, %ids: tensor<(n)xi64>) {
  %0 = aten.embedding(%table, %ids)
  %1 = aten.softmax(%0, -1)
  %2 = custom.op(%1) : tensor<(n)x512xbf16>
  %3 = aten.index_select(%2, 0, %ids)
  %4 = aten.sin(%3)
  return %4
}
