// A frozen input layer, a wide layer with most of the parameters, and a small classifier.

func.func @model(%x: tensor<32x50xf32> {nn.name = "x"},
                 %label: tensor<32xi64> {nn.name = "label"}) -> tensor<f32> {
  %w0 = nn.parameter "stem.weight" normal(0.0, 0.14) : tensor<200x50xf32>
  %stem = nn.linear %x, %w0 : (tensor<32x50xf32>, tensor<200x50xf32>) -> tensor<32x200xf32>

  %w1 = nn.parameter "wide.weight" normal(0.0, 0.07) : tensor<1000x200xf32>
  %b1 = nn.parameter "wide.bias" zeros : tensor<1000xf32>
  %wide = nn.linear %stem, %w1, %b1 : (tensor<32x200xf32>, tensor<1000x200xf32>, tensor<1000xf32>) -> tensor<32x1000xf32>
  %active = nn.gelu %wide : tensor<32x1000xf32>

  %w2 = nn.parameter "head.weight" normal(0.0, 0.03) : tensor<10x1000xf32>
  %b2 = nn.parameter "head.bias" zeros : tensor<10xf32>
  %logits = nn.linear %active, %w2, %b2 : (tensor<32x1000xf32>, tensor<10x1000xf32>, tensor<10xf32>) -> tensor<32x10xf32>
  %loss = nn.cross_entropy %logits, %label : (tensor<32x10xf32>, tensor<32xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
