// One linear layer, whose optimizer state is sharded along the axis named "dp".

!square = tensor<10x10xf32>

func.func @model(%x: !square {nn.name = "x"}, %label: !square {nn.name = "label"}) -> tensor<f32> {
  %w = nn.parameter "weight" uniform(-0.3, 0.3) : !square
  %b = nn.parameter "bias" uniform(-0.3, 0.3) : tensor<10xf32>
  %y = nn.linear %x, %w, %b : (!square, !square, tensor<10xf32>) -> !square
  %error = nn.subtract %y, %label : !square
  %squared = nn.square %error : !square
  %loss = nn.mean %squared : (!square) -> tensor<f32>
  return %loss : tensor<f32>
}
