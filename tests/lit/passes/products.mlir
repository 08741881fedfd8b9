// RUN: primfuse-opt %s --decompose --simplify --fuse --target=sm_90 --split-input-file | FileCheck %s
// RUN: primfuse-opt %s --decompose --fuse --target=sm_90 --split-input-file --remarks -o /dev/null 2>&1 \
// RUN:   | FileCheck %s --check-prefix=WHY
// RUN: primfuse-opt %s --decompose --simplify --fuse --online --split --map --target=sm_90 --split-input-file \
// RUN:   | FileCheck %s --check-prefix=MAP

// The norm, the widening, the scale and the residual are all in the product's kernel.
// CHECK-LABEL: func @decode
// CHECK: kernel.launch
// CHECK-NOT: kernel.launch
// CHECK: group @
// CHECK-DAG: kernel.reduce({{.*}}kind = sum)
// CHECK-DAG: kernel.read({{.*}}) : i8
// CHECK: kernel.state({{.*}}reducer = dot
// MAP-LABEL: func @decode
// MAP: map.tiles(along_depth = true, height = 2, width = 16, columns = 1
func @decode(%x: tensor<1x2048xbf16>, %w: tensor<2048x2048xi8>, %scale: tensor<2048xbf16>) {
  %0 = aten.rms_norm(%x, [2048])
  %1 = aten._to_copy(%w, dtype = bf16)
  %2 = aten.linear(%0, %1)
  %3 = aten.mul(%2, %scale)
  %4 = aten.add(%3, %x)
  return %4
}

// -----

// CHECK-LABEL: func @prefill
// CHECK: aten.addmm.default(%bias, %x, %
// CHECK-NOT: kernel.launch
func @prefill(%x: tensor<512x2048xbf16>, %w: tensor<2048x2048xbf16>, %bias: tensor<2048xbf16>) {
  // WHY: [[@LINE+1]]:8: remark: with more than 16 rows and columns, the library's product is the faster
  %0 = aten.linear(%x, %w, %bias)
  return %0
}

// -----

// Four heads share each key, so they are the rows of one tile. A hidden key is not read.
// CHECK-LABEL: func @attend
// CHECK-COUNT-2: kernel.launch
// CHECK-NOT: kernel.launch
// CHECK: kernel.read({{.*}}guard = [v0[2] - 1]) : bf16
// MAP-LABEL: func @attend
// MAP: map.tiles(along_depth = true, {{.*}}columns = 4
// MAP: map.tiles(height = 2, width = 16, columns = 4
func @attend(%q: tensor<1x32x1x64xbf16>, %k: tensor<1x8x1024x64xbf16>, %v: tensor<1x8x1024x64xbf16>, %mask: tensor<1x1024xbool>) {
  %0 = primfuse.attention(%q, %k, %v, %mask, false, none, true)
  return %0
}
