!x = tensor<128x1024xf32>
!w = tensor<1024x1024xf32>

func.func @layer(%x: !x) -> !x {
  %w = nn.parameter "weight" normal(0.0, 0.125) : !w
  %h = nn.linear %x, %w : (!x, !w) -> !x
  %y = nn.tanh %h : !x
  return %y : !x
}

func.func @model(%x: !x {nn.name = "x"}) -> tensor<f32> {
  %y = nn.repeat "h" 2 times @layer(%x) : (!x) -> !x
  %loss = nn.sum %y : (!x) -> tensor<f32>
  return %loss : tensor<f32>
}
