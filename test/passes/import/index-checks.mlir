// RUN: meshwright-opt %s --annotate | FileCheck %s

// The host checks an input that is copied to a lookup. The device checks a computed index, unless it is known to be in
// range. The model shifts `labels` itself.
// CHECK:      nn.index_checks = {{.*}}index-checks.mlir:[[#@LINE+17]]:{{.*}}, 5]
// CHECK-SAME: nn.label_shifts = {labels = 1 : i64}, nn.loss_mask = "labels"
// CHECK:      %[[IDS:.*]] = nn.input "ids" {limit = 5 : i64}
// CHECK:      nn.input "labels" {ignored = -100 : i64, limit = 7 : i64}
// CHECK:      nn.embedding %[[IDS]],
// CHECK-NEXT: %[[SUM:.*]] = nn.add
// CHECK-NEXT: %[[CHECKED:.*]] = nn.check_index %[[SUM]] {id = 0 : i64, limit = 5 : i64}
// CHECK-NEXT: nn.embedding %[[CHECKED]],
// CHECK-NOT:  nn.check_index
!ids = tensor<2x3xi64>
!rows = tensor<2x3x7xf32>
func.func @model(%ids: !ids {nn.name = "ids"}, %labels: tensor<2x4xi64> {nn.name = "labels"}) -> tensor<f32> {
  %table = nn.parameter "table" ones : tensor<5x7xf32>
  %checked = nn.check_index %ids {limit = 6} : !ids
  %direct = nn.embedding %checked, %table : (!ids, tensor<5x7xf32>) -> !rows

  %doubled = nn.add %ids, %ids : !ids
  %computed = nn.embedding %doubled, %table : (!ids, tensor<5x7xf32>) -> !rows
  %positions = nn.iota {dim = 1} : !ids
  %known = nn.embedding %positions, %table : (!ids, tensor<5x7xf32>) -> !rows
  %sum = nn.add %direct, %computed : !rows
  %logits = nn.add %sum, %known : !rows
  %next = nn.slice %labels {dim = 1, start = 1, end = 4} : (tensor<2x4xi64>) -> !ids
  %loss = nn.cross_entropy %logits, %next : (!rows, !ids) -> tensor<f32>
  return %loss : tensor<f32>
}
