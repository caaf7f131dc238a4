// Learns to add two integers below 32, with a batch of 128 pairs.

!state = tensor<128x64xf32>
!hidden = tensor<128x256xf32>
!logits = tensor<128x63xf32>

func.func @block(%x: !state) -> !state {
  %up = nn.parameter "up.weight" normal(0.0, 0.1) : tensor<256x64xf32>
  %down = nn.parameter "down.weight" normal(0.0, 0.05) : tensor<64x256xf32>
  %h = nn.linear %x, %up : (!state, tensor<256x64xf32>) -> !hidden
  %active = nn.gelu %h : !hidden
  %change = nn.linear %active, %down : (!hidden, tensor<64x256xf32>) -> !state
  %y = nn.add %x, %change : !state
  return %y : !state
}

func.func @model(%pair: tensor<128x2xi64> {nn.name = "pair"},
                 %sum: tensor<128xi64> {nn.name = "sum"})
    -> (tensor<f32>, !logits {nn.name = "logits"}) {
  %table = nn.parameter "numbers" normal(0.0, 0.5) : tensor<32x32xf32>
  %rows = nn.embedding %pair, %table : (tensor<128x2xi64>, tensor<32x32xf32>) -> tensor<128x2x32xf32>
  %x = nn.reshape %rows : (tensor<128x2x32xf32>) -> !state
  %h = nn.repeat "blocks" 2 times @block(%x) : (!state) -> !state
  %head = nn.parameter "head" normal(0.0, 0.02) : tensor<63x64xf32>
  %logits = nn.linear %h, %head : (!state, tensor<63x64xf32>) -> !logits
  %loss = nn.cross_entropy %logits, %sum : (!logits, tensor<128xi64>) -> tensor<f32>
  return %loss, %logits : tensor<f32>, !logits
}
