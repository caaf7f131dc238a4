// Three blocks whose activations are sharded by batch, by sequence, and by both. Each
// parameter's gradient is reduced only over the axes that shard its own block.

!tokens = tensor<4x512x1024xf32>
!hidden = tensor<4x512x4096xf32>
!vector = tensor<1024xf32>

dist.mesh @mesh ["x" = 2, "y" = 4]

func.func @block(%x: !tokens) -> !tokens {
  %gain = nn.parameter "norm.weight" ones : !vector
  %shift = nn.parameter "norm.bias" zeros : !vector
  %w0 = nn.parameter "up.weight" normal(0.0, 0.02) : tensor<1024x4096xf32>
  %b0 = nn.parameter "up.bias" zeros : tensor<4096xf32>
  %w1 = nn.parameter "down.weight" normal(0.0, 0.02) : tensor<4096x1024xf32>
  %b1 = nn.parameter "down.bias" zeros : !vector

  %normed = nn.layer_norm %x, %gain, %shift {eps = 1.0e-5} : (!tokens, !vector, !vector) -> !tokens
  %up = nn.matmul %normed, %w0 : (!tokens, tensor<1024x4096xf32>) -> !hidden
  %h = nn.add %up, %b0 : (!hidden, tensor<4096xf32>) -> !hidden
  %active = nn.gelu %h {approximate = "tanh"} : !hidden
  %down = nn.matmul %active, %w1 : (!hidden, tensor<4096x1024xf32>) -> !tokens
  %y = nn.add %down, %b1 : (!tokens, !vector) -> !tokens
  %kept = nn.dropout %y {p = 0.1} : !tokens
  return %kept : !tokens
}

func.func @model(%input: !tokens {nn.name = "input"}) -> tensor<f32> {
  %in0 = dist.shard %input on @mesh [shard(0), replicate] : !tokens
  %y0 = nn.call "block0" @block(%in0) : (!tokens) -> !tokens
  %out0 = dist.shard %y0 on @mesh [shard(0), replicate] : !tokens

  %x1 = nn.gelu %out0 {approximate = "tanh"} : !tokens
  %in1 = dist.shard %x1 on @mesh [replicate, shard(1)] : !tokens
  %y1 = nn.call "block1" @block(%in1) : (!tokens) -> !tokens
  %out1 = dist.shard %y1 on @mesh [replicate, shard(1)] : !tokens

  %x2 = nn.gelu %out1 {approximate = "tanh"} : !tokens
  %in2 = dist.shard %x2 on @mesh [shard(0), shard(1)] : !tokens
  %y2 = nn.call "block2" @block(%in2) : (!tokens) -> !tokens

  %loss = nn.sum %y2 : (!tokens) -> tensor<f32>
  return %loss : tensor<f32>
}
