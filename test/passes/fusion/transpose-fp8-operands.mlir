// RUN: meshwright-opt %s --transpose-fp8-operands | FileCheck %s

!f = tensor<1024xf32>
!q = tensor<1024xf8E4M3FN>
!s = tensor<1xf32>

// The columns of b are not contiguous. Its transposed copy follows the op that quantizes it, and both matmuls share it.
// CHECK-LABEL: func @shared_copy
// CHECK:       %[[B:.*]] = exec.map convert
// CHECK:       %[[COPY:.*]] = exec.insert_slices %[[B]]
// CHECK:       %[[A:.*]] = exec.map convert
// CHECK-NOT:   exec.insert_slices
// CHECK:       %[[FIRST:.*]] = exec.view %[[COPY]]
// CHECK-NEXT:  exec.matmul<{{.*}}> %{{.*}}, %[[FIRST]] scales
// CHECK-NOT:   exec.insert_slices
// CHECK:       %[[SECOND:.*]] = exec.view %[[COPY]]
// CHECK-NEXT:  exec.matmul<{{.*}}> %{{.*}}, %[[SECOND]] scales
func.func @shared_copy(%x: !f, %y: !f, %s: !s) -> (!f, !f) {
  %b = exec.map convert %y : (!f) -> !q
  %a = exec.map convert %x : (!f) -> !q
  %0 = exec.matmul<batch = 1, m = 32, n = 32, k = 32> %a, %b scales %s, %s : !s, !s : !q, !q -> !f
  %1 = exec.matmul<batch = 1, m = 32, n = 32, k = 32> %b, %b scales %s, %s : !s, !s : !q, !q -> !f
  return %0, %1 : !f, !f
}
