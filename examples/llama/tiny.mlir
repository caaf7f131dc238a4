// A tiny Llama with dropout. It takes the same strategies as model.mlir.

!ids = tensor<8x12xi64>
!tokens = tensor<8x12x64xf32>
!keys = tensor<8x12x32xf32>
!fused = tensor<8x12x176xf32>
!hidden = tensor<8x12x88xf32>
!by_token = tensor<8x12x8x8xf32>
!by_head = tensor<8x8x12x8xf32>
!keys_by_token = tensor<8x12x4x8xf32>
!keys_by_head = tensor<8x4x12x8xf32>
!logits = tensor<8x12x101xf32>
!table = tensor<101x64xf32>
!square = tensor<64x64xf32>

func.func @norm(%x: !tokens) -> !tokens {
  %w = nn.parameter "weight" ones : tensor<64xf32>
  %y = nn.rms_norm %x, %w {eps = 1.0e-5} : (!tokens, tensor<64xf32>) -> !tokens
  return %y : !tokens
}

func.func @key_heads(%x: !tokens) -> !keys_by_head {
  %w = nn.parameter "weight" normal(0.0, 0.02) : tensor<32x64xf32>
  %flat = nn.linear %x, %w : (!tokens, tensor<32x64xf32>) -> !keys
  %split = nn.reshape %flat : (!keys) -> !keys_by_token
  %y = nn.transpose %split {dims = [0, 2, 1, 3]} : (!keys_by_token) -> !keys_by_head
  return %y : !keys_by_head
}

func.func @attention(%x: !tokens) -> !tokens {
  %wq = nn.parameter "q.weight" normal(0.0, 0.02) : !square
  %flat = nn.linear %x, %wq : (!tokens, !square) -> !tokens
  %split = nn.reshape %flat : (!tokens) -> !by_token
  %q = nn.transpose %split {dims = [0, 2, 1, 3]} : (!by_token) -> !by_head
  %k = nn.call "k" @key_heads(%x) : (!tokens) -> !keys_by_head
  %v = nn.call "v" @key_heads(%x) : (!tokens) -> !keys_by_head
  %turned_q = nn.rotary %q : !by_head
  %turned_k = nn.rotary %k : !keys_by_head
  %mixed = nn.attention %turned_q, %turned_k, %v {causal = true, p = 0.1}
      : (!by_head, !keys_by_head, !keys_by_head) -> !by_head
  %back = nn.transpose %mixed {dims = [0, 2, 1, 3]} : (!by_head) -> !by_token
  %joined = nn.reshape %back : (!by_token) -> !tokens
  %wo = nn.parameter "out.weight" normal(0.0, 0.02) : !square
  %y = nn.linear %joined, %wo : (!tokens, !square) -> !tokens
  return %y : !tokens
}

func.func @mlp(%x: !tokens) -> !tokens {
  %w0 = nn.parameter "gate_up.weight" normal(0.0, 0.02) : tensor<176x64xf32>
  %w1 = nn.parameter "down.weight" normal(0.0, 0.02) : tensor<64x88xf32>
  %both = nn.linear %x, %w0 : (!tokens, tensor<176x64xf32>) -> !fused
  %gate, %up = nn.split %both {dim = 2, sizes = [88, 88]} : (!fused) -> (!hidden, !hidden)
  %open = nn.silu %gate : !hidden
  %h = nn.multiply %open, %up : !hidden
  %y = nn.linear %h, %w1 : (!hidden, tensor<64x88xf32>) -> !tokens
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
  %head = nn.parameter "head" normal(0.0, 0.02) : !table
  %x = nn.embedding %ids, %table {nn.name = "first_residual"} : (!ids, !table) -> !tokens
  %h = nn.repeat "h" 4 times @layer(%x) : (!tokens) -> !tokens
  %normed = nn.call "norm" @norm(%h) : (!tokens) -> !tokens
  %logits = nn.linear %normed, %head : (!tokens, !table) -> !logits
  %loss = nn.cross_entropy %logits, %target : (!logits, !ids) -> tensor<f32>
  return %loss : tensor<f32>
}
