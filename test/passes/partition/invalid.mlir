// RUN: meshwright-opt %s --partition --split-input-file --verify-diagnostics -o /dev/null

// --partition requires a layout on every value. The first case is the valid control.

!scalar = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
dist.mesh @m ["x" = 1]
func.func @with_layouts() -> !scalar {
  %w = nn.parameter "w" ones : !scalar
  return %w : !scalar
}

// -----

dist.mesh @m ["x" = 1]
func.func @without_layouts() -> tensor<f32> {
  // expected-error @+1 {{--complete}}
  %w = nn.parameter "w" ones : tensor<f32>
  return %w : tensor<f32>
}
