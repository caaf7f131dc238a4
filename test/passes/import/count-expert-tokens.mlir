// RUN: meshwright-opt %s --count-expert-tokens | FileCheck %s
// RUN: sed 's/= true/= false/' %s | meshwright-opt --count-expert-tokens | FileCheck %s --check-prefix=OFF

// CHECK-LABEL: func @model() -> (tensor<8x4xf32>, tensor<3xf32> {nn.name = "tokens_per_expert.0"})
// CHECK:         %[[EXPERTS:.*]] = nn.input "experts"
// CHECK:         %[[FLAT:.*]] = nn.reshape %[[EXPERTS]]
// CHECK:         %[[SUMS:.*]] = nn.scatter %[[FLAT]], {{.*}} -> tensor<3x1xf32>
// CHECK:         %[[COUNTS:.*]] = nn.reshape %[[SUMS]]
// CHECK:         return %{{.*}}, %[[COUNTS]]
// OFF:         func @model() -> tensor<8x4xf32>
!x = tensor<8x4xf32>
!w = tensor<3x4x4xf32>
module attributes {dist.strategy = #dist.strategy<count_expert_tokens = true>} {
  func.func @model() -> !x {
    %x = nn.input "x" : !x
    %experts = nn.input "experts" : tensor<8x2xi64>
    %scores = nn.input "scores" : tensor<8x2xf32>
    %w = nn.parameter "w" ones : !w
    %y = nn.experts %x, %experts, %scores, %w, %w : (!x, tensor<8x2xi64>, tensor<8x2xf32>, !w, !w) -> !x {
    ^body(%hidden: tensor<f32>):
      %activation = nn.relu %hidden : tensor<f32>
      nn.yield %activation : tensor<f32>
    }
    return %y : !x
  }
}
