func.func @model(%ids: tensor<4x3xi64> {nn.name = "ids"}, %labels: tensor<4x3xi64> {nn.name = "labels"}) -> tensor<f32> {
  %table = nn.parameter "table" normal(0.0, 0.5) : tensor<7x6xf32>
  %weight = nn.parameter "up.weight" uniform(-0.5, 0.5) : tensor<6x6xf32>
  %bias = nn.parameter "up.bias" zeros : tensor<6xf32>
  %x = nn.embedding %ids, %table : (tensor<4x3xi64>, tensor<7x6xf32>) -> tensor<4x3x6xf32>
  %h = nn.linear %x, %weight, %bias : (tensor<4x3x6xf32>, tensor<6x6xf32>, tensor<6xf32>) -> tensor<4x3x6xf32>
  %active = nn.gelu %h : tensor<4x3x6xf32>
  %dropped = nn.dropout %active {p = 0.25} : tensor<4x3x6xf32>
  %logits = nn.linear %dropped, %table : (tensor<4x3x6xf32>, tensor<7x6xf32>) -> tensor<4x3x7xf32>
  %loss = nn.cross_entropy %logits, %labels : (tensor<4x3x7xf32>, tensor<4x3xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
