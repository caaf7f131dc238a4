// A tiny GPT-2 with dropout. It takes the same strategies as model.mlir.

!ids = tensor<8x12xi64>
!tokens = tensor<8x12x32xf32>
!fused = tensor<8x12x96xf32>
!hidden = tensor<8x12x128xf32>
!by_token = tensor<8x12x4x8xf32>
!by_head = tensor<8x4x12x8xf32>
!logits = tensor<8x12x101xf32>
!table = tensor<101x32xf32>
!vector = tensor<32xf32>

func.func @norm(%x: !tokens) -> !tokens {
  %w = nn.parameter "weight" ones : !vector
  %b = nn.parameter "bias" zeros : !vector
  %y = nn.layer_norm %x, %w, %b : (!tokens, !vector, !vector) -> !tokens
  return %y : !tokens
}

func.func @heads(%x: !tokens) -> !by_head {
  %split = nn.reshape %x : (!tokens) -> !by_token
  %y = nn.transpose %split {dims = [0, 2, 1, 3]} : (!by_token) -> !by_head
  return %y : !by_head
}

func.func @attention(%x: !tokens) -> !tokens {
  %w = nn.parameter "qkv.weight" normal(0.0, 0.02) : tensor<96x32xf32>
  %b = nn.parameter "qkv.bias" zeros : tensor<96xf32>
  %qkv = nn.linear %x, %w, %b : (!tokens, tensor<96x32xf32>, tensor<96xf32>) -> !fused
  %parts:3 = nn.split %qkv {dim = 2, sizes = [32, 32, 32]} : (!fused) -> (!tokens, !tokens, !tokens)
  %q = nn.call "q" @heads(%parts#0) : (!tokens) -> !by_head
  %k = nn.call "k" @heads(%parts#1) : (!tokens) -> !by_head
  %v = nn.call "v" @heads(%parts#2) : (!tokens) -> !by_head
  %mixed = nn.attention %q, %k, %v {causal = true, p = 0.1} : !by_head
  %back = nn.transpose %mixed {dims = [0, 2, 1, 3]} : (!by_head) -> !by_token
  %joined = nn.reshape %back : (!by_token) -> !tokens
  %wo = nn.parameter "out.weight" normal(0.0, 0.02) : tensor<32x32xf32>
  %bo = nn.parameter "out.bias" zeros : !vector
  %y = nn.linear %joined, %wo, %bo : (!tokens, tensor<32x32xf32>, !vector) -> !tokens
  return %y : !tokens
}

func.func @mlp(%x: !tokens) -> !tokens {
  %w0 = nn.parameter "up.weight" normal(0.0, 0.02) : tensor<128x32xf32>
  %b0 = nn.parameter "up.bias" zeros : tensor<128xf32>
  %w1 = nn.parameter "down.weight" normal(0.0, 0.02) : tensor<32x128xf32>
  %b1 = nn.parameter "down.bias" zeros : !vector
  %h = nn.linear %x, %w0, %b0 : (!tokens, tensor<128x32xf32>, tensor<128xf32>) -> !hidden
  %active = nn.gelu %h {approximate = "tanh"} : !hidden
  %y = nn.linear %active, %w1, %b1 : (!hidden, tensor<32x128xf32>, !vector) -> !tokens
  return %y : !tokens
}

func.func @layer(%x: !tokens) -> !tokens {
  %n0 = nn.call "attention_norm" @norm(%x) : (!tokens) -> !tokens
  %attended = nn.call "attention" @attention(%n0) : (!tokens) -> !tokens
  %kept = nn.dropout %attended {p = 0.1} : !tokens
  %middle = nn.add %x, %kept {nn.name = "residual"} : !tokens
  %n1 = nn.call "mlp_norm" @norm(%middle) : (!tokens) -> !tokens
  %fed = nn.call "mlp" @mlp(%n1) : (!tokens) -> !tokens
  %y = nn.add %middle, %fed {nn.name = "final_residual"} : !tokens
  return %y : !tokens
}

func.func @model(%ids: !ids {nn.name = "ids"}, %target: !ids {nn.name = "target"}) -> tensor<f32> {
  %table = nn.parameter "tokens" normal(0.0, 0.02) : !table
  %positions = nn.parameter "positions" normal(0.0, 0.02) : tensor<12x32xf32>
  %embedded = nn.embedding %ids, %table : (!ids, !table) -> !tokens
  %x = nn.add %embedded, %positions {nn.name = "first_residual"} : (!tokens, tensor<12x32xf32>) -> !tokens
  %h = nn.repeat "h" 4 times @layer(%x) : (!tokens) -> !tokens
  %normed = nn.call "norm" @norm(%h) : (!tokens) -> !tokens
  %logits = nn.linear %normed, %table : (!tokens, !table) -> !logits
  %loss = nn.cross_entropy %logits, %target : (!logits, !ids) -> tensor<f32>
  return %loss : tensor<f32>
}
