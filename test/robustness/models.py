"""Small models whose results can be computed analytically."""

#: The loss is mean(x * w), so the gradient of w[j] is half the mean of column j of x.
LINEAR_MODEL = """
func.func @model(%x: tensor<4x2xf32> {nn.name = "x"}) -> (tensor<f32>, tensor<4x2xf32> {nn.name = "y"}) {
  %w = nn.parameter "w" ones : tensor<2xf32>
  %y = nn.multiply %x, %w : (tensor<4x2xf32>, tensor<2xf32>) -> tensor<4x2xf32>
  %loss = nn.mean %y : (tensor<4x2xf32>) -> tensor<f32>
  return %loss, %y : tensor<f32>, tensor<4x2xf32>
}"""

#: A bigram model with tied embedding and output weights. ATTRIBUTES is a placeholder for the function's attributes.
TIED_MODEL_TEMPLATE = """
func.func @model(%ids: tensor<4xi64> {nn.name = "ids"}, %labels: tensor<4xi64> {nn.name = "labels"})
    -> (tensor<f32>, tensor<4x5xf32> {nn.name = "logits"}) ATTRIBUTES {
  %table = nn.parameter "base.table" normal(0.0, 1.0) : tensor<5x3xf32>
  %bias = nn.parameter "base.bias" zeros : tensor<5xf32>
  %h = nn.embedding %ids, %table : (tensor<4xi64>, tensor<5x3xf32>) -> tensor<4x3xf32>
  %logits = nn.linear %h, %table, %bias : (tensor<4x3xf32>, tensor<5x3xf32>, tensor<5xf32>) -> tensor<4x5xf32>
  %loss = nn.cross_entropy %logits, %labels : (tensor<4x5xf32>, tensor<4xi64>) -> tensor<f32>
  return %loss, %logits : tensor<f32>, tensor<4x5xf32>
}"""
TIED_WITH_ALIAS = TIED_MODEL_TEMPLATE.replace("ATTRIBUTES", 'attributes {nn.aliases = {"head" = "base.table"}}')
TIED_WITHOUT_ALIAS = TIED_MODEL_TEMPLATE.replace("ATTRIBUTES", "")


def shard_batch(input_name, rank_count=2):
    return {
        "meshes": {"world": {"axes": ["dp"], "shape": [rank_count]}},
        "place": [{"match": input_name, "placements": ["shard(0)"]}],
    }
