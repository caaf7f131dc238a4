"""Tests that tiny Hugging Face models and torch.nn transformer layers match PyTorch's losses and gradients."""

import meshwright
import pytest
import torch
from oracle import assert_same_gradients, compute_weighted_mean_square, create_adamw_strategy, train_in_pytorch
from tiny_models import TENSOR_PARALLEL_PATTERNS, create_batch_for_model, create_dp_tp_strategy, create_tiny_model
from torch import nn


@pytest.mark.parametrize("name", TENSOR_PARALLEL_PATTERNS)
def test_single_rank_gradients_match_pytorch(name):
    assert_same_gradients(create_tiny_model(name), create_batch_for_model(name))


@pytest.mark.parametrize("name", TENSOR_PARALLEL_PATTERNS)
def test_dp_tp_gradients_with_padding_match_pytorch(name):
    assert_same_gradients(
        create_tiny_model(name), create_batch_for_model(name, padded=True), create_dp_tp_strategy(name)
    )


def test_pipeline_with_recompute_and_tied_weights_matches_pytorch():
    strategy = {"pipeline": {"stages": 2}, "micro_batches": 2, "recompute": ["transformer.h.*.mlp"]}
    assert_same_gradients(create_tiny_model("gpt2"), create_batch_for_model("gpt2"), strategy)


def test_scaled_rotary_embedding_matches_pytorch():
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"original_max_position_embeddings": 32, "rope_theta": 100.0}
    assert_same_gradients(create_tiny_model("llama", rope_parameters=scaling), create_batch_for_model("llama"))


def test_eager_attention_implementation_matches_pytorch():
    assert_same_gradients(
        create_tiny_model("llama", attn_implementation="eager"), create_batch_for_model("llama", padded=True)
    )


def test_twenty_steps_match_pytorch():
    module, batches = create_tiny_model("llama"), [create_batch_for_model("llama") for _ in range(20)]
    trainer = meshwright.compile(module, batches[0], create_dp_tp_strategy("llama") | create_adamw_strategy(1e-3))
    _, expected = train_in_pytorch(module, batches, 1e-3)
    assert [trainer.step(batch).loss for batch in batches] == pytest.approx(expected, rel=1e-4)


class EncoderDecoder(nn.Module):
    def __init__(self, dropout=0.0, **layer_options):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(16, 2, 24, dropout, **layer_options)
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 24, dropout, **layer_options), 1)

    def forward(self, source, target, padding):
        causal_mask = nn.Transformer.generate_square_subsequent_mask(4)
        memory = self.encoder(source, src_key_padding_mask=padding)
        return compute_weighted_mean_square(self.decoder(target, memory, causal_mask, memory_key_padding_mask=padding))


def create_encoder_decoder_batch():
    padding = torch.arange(4) >= torch.tensor([[4], [1], [3], [2]])
    return {"source": torch.randn(4, 4, 16), "target": torch.randn(4, 4, 16), "padding": padding}


def test_nn_transformer_matches_pytorch():
    assert_same_gradients(EncoderDecoder(), create_encoder_decoder_batch())


def test_nn_transformer_under_dp_tp_matches_pytorch():
    strategy = {
        "meshes": {"world": {"axes": ["dp", "tp"], "shape": [2, 2]}},
        "place": [
            {"match": "source", "placements": ["shard(0)", "replicate"]},
            {"match": "*.{in_proj_weight,linear1.weight}", "placements": ["replicate", "shard(0)"]},
            {"match": "encoder", "placements": ["shard(0)", "shard(1)"]},
        ],
    }
    assert_same_gradients(
        EncoderDecoder(batch_first=True, norm_first=True, activation="gelu"), create_encoder_decoder_batch(), strategy
    )


def test_nn_transformer_export_preserves_dropout(tmp_path):
    meshwright.export(EncoderDecoder(dropout=0.25), create_encoder_decoder_batch(), tmp_path)
    dropout_lines = [line for line in (tmp_path / "model.mlir").read_text().splitlines() if "p = 0.25" in line]
    assert [sum(f"nn.{op} " in line for line in dropout_lines) for op in ("attention", "dropout")] == [3, 7]
