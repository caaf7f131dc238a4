// Three linear layers and a cross-entropy, for 100 samples on each of four ranks.

!hidden = tensor<400x1000xf32>

func.func @layer(%x: !hidden) -> !hidden {
  %w = nn.parameter "weight" uniform(-0.0316, 0.0316) : tensor<1000x1000xf32>
  %b = nn.parameter "bias" uniform(-0.0316, 0.0316) : tensor<1000xf32>
  %y = nn.linear %x, %w, %b : (!hidden, tensor<1000x1000xf32>, tensor<1000xf32>) -> !hidden
  return %y : !hidden
}

func.func @model(%x: !hidden {nn.name = "x"},
                 %label: tensor<400xi64> {nn.name = "label"}) -> tensor<f32> {
  %h = nn.repeat "layers" 2 times @layer(%x) : (!hidden) -> !hidden
  %w = nn.parameter "layers.2.weight" uniform(-0.0316, 0.0316) : tensor<10x1000xf32>
  %b = nn.parameter "layers.2.bias" uniform(-0.0316, 0.0316) : tensor<10xf32>
  %logits = nn.linear %h, %w, %b : (!hidden, tensor<10x1000xf32>, tensor<10xf32>) -> tensor<400x10xf32>
  %loss = nn.cross_entropy %logits, %label : (tensor<400x10xf32>, tensor<400xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
