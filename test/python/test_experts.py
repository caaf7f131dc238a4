"""Compares mixture-of-experts models with eager PyTorch, on one rank and with expert parallelism."""

import meshwright
import peft
import pytest
import torch
import transformers
from oracle import assert_same_gradients, compute_gradients, compute_loss, compute_relative_errors
from test_compaction import assert_same_step, compile_without_updates, create_batch
from tiny_models import TINY_SIZES, VOCABULARY_SIZE, create_batch_for_model

LATENT_ATTENTION = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
DEEPSEEK_EXPERTS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
MODELS = {
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 8}),
    "qwen3": ("Qwen3MoeForCausalLM", {"num_experts": 6, "moe_intermediate_size": 16, "norm_topk_prob": True}),
    "deepseek": (
        "DeepseekV3ForCausalLM",
        LATENT_ATTENTION | DEEPSEEK_EXPERTS | {"moe_intermediate_size": 16, "num_key_value_heads": 4},
    ),
    "gpt_oss": ("GptOssForCausalLM", {"num_local_experts": 5, "head_dim": 8, "sliding_window": 4}),
}
EXPERTS = "*.experts.*"
EXPERT_PARALLEL = {
    "meshes": {"world": {"axes": ["ep"], "shape": [4]}},
    "place": [{"match": "input_ids", "placements": ["shard(0)"]}, {"match": EXPERTS, "placements": ["shard(0)"]}],
}
PLANS = {
    "one_rank": {},
    "ep": EXPERT_PARALLEL,
    "dp_ep_pipeline": {
        "meshes": {"world": {"axes": ["dp", "ep"], "shape": [2, 2]}},
        "place": [
            {"match": "input_ids", "placements": ["shard(0)", "shard(0)"]},
            {"match": EXPERTS, "placements": ["replicate", "shard(0)"]},
        ],
        "pipeline": {"stages": 2},
    },
}


def create_model(name, **options):
    torch.manual_seed(0)
    class_name, model_options = MODELS[name]
    model_class = getattr(transformers, class_name)
    config = TINY_SIZES | {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.1, "use_cache": False}
    config |= {"num_key_value_heads": 2, "num_experts_per_tok": 3}
    model = model_class(model_class.config_class(**config | model_options | options))
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    return model


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", MODELS)
def test_model_matches_pytorch(name, plan):
    """All but DeepSeek-V3 have a load-balancing loss. Four ranks do not divide 5 or 6 experts."""
    model = create_model(name, output_router_logits=name != "deepseek")
    assert_same_gradients(model, create_batch_for_model(name, padded=plan == "ep"), PLANS[plan])


def select_first_of_ties(x, k, dim=-1):
    return tuple(result.narrow(dim, 0, k) for result in x.sort(dim=dim, descending=True, stable=True))


@pytest.mark.parametrize("routing", ["empty_expert", "one_expert", "tied_scores"])
def test_extreme_routing_matches_pytorch(routing, monkeypatch):
    model = create_model("gpt_oss", num_experts_per_tok=1 if routing == "one_expert" else 2)
    batch = create_batch_for_model("gpt_oss")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[3] = 20 if routing == "one_expert" else -20
        if routing == "tied_scores":
            layer.mlp.router.weight.data.zero_()
            layer.mlp.router.bias.data.zero_()
    trainer = meshwright.compile(model, batch, EXPERT_PARALLEL | {"count_expert_tokens": True})
    monkeypatch.setattr(torch, "topk", select_first_of_ties)
    errors = compute_relative_errors(trainer.gradients(batch), compute_gradients(model, compute_loss(model, batch)))
    assert max(errors.values()) < 1e-4
    outputs = trainer.step(batch).outputs
    counts = [outputs[f"tokens_per_expert.1.{expert}"] for expert in range(5)]
    if routing == "empty_expert":
        assert (counts[3], sum(counts)) == (0, 64)
    else:
        assert counts == ([0, 0, 0, 32, 0] if routing == "one_expert" else [32, 32, 0, 0, 0])


def test_load_balancing_loss_per_micro_batch():
    model, batch = (
        create_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0),
        create_batch_for_model("mixtral"),
    )
    strategy = PLANS["dp_ep_pipeline"] | {"micro_batches": 2}
    with pytest.raises(meshwright.InputError, match="set statistics_per_micro_batch"):
        meshwright.compile(model, batch, strategy)
    trainer = meshwright.compile(model, batch, strategy | {"statistics_per_micro_batch": True})
    halves = [{name: x.chunk(2)[index] for name, x in batch.items()} for index in range(2)]
    loss = sum(compute_loss(model, half) for half in halves) / 2
    assert max(compute_relative_errors(trainer.gradients(batch), compute_gradients(model, loss)).values()) < 1e-4
    assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-5)


def test_lora_on_experts_with_packed_tokens():
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    model, batch = peft.get_peft_model(create_model("qwen3"), config), create_batch("right")
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    assert_same_step(compile_without_updates(model, batch), model, batch)


@pytest.mark.parametrize("name", ["mixtral", "qwen3"])
def test_meta_model_loads_the_saved_matrix_of_each_expert(name, tmp_path):
    model, batch = create_model(name), create_batch_for_model(name)
    model.save_pretrained(tmp_path / "base", max_shard_size="50KB")
    with torch.device("meta"):
        meta_model = create_model(name)
    meta_model.requires_grad_(False).model.norm.requires_grad_()
    trainer = meshwright.compile(meta_model, batch, EXPERT_PARALLEL, load=tmp_path / "base")
    # The checkpoint refers to the frozen matrices.
    trainer.save(tmp_path / "checkpoint")
    assert sum(x.stat().st_size for x in (tmp_path / "checkpoint").glob("*.safetensors")) < 10_000
    resumed = meshwright.compile(meta_model, batch, load=tmp_path / "checkpoint")
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_activation_that_is_not_element_wise():
    model = create_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.act_fn = torch.nn.Softmax(-1)
    assert_same_gradients(model, create_batch_for_model("mixtral"), EXPERT_PARALLEL)


class SortingExperts(torch.nn.Module):
    """A user's own layer, with a z-loss."""

    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(16, 5)
        self.matrices = torch.nn.Parameter(torch.randn(5, 16, 8))

    def forward(self, x):
        logits = self.router(x)
        scores, experts = logits.sigmoid().topk(2)
        order = experts.flatten().argsort(stable=True)
        ends = torch.bincount(experts.flatten(), minlength=5).cumsum(0).int()
        rows = torch.nn.functional.grouped_mm(x[order // 2].bfloat16(), self.matrices.bfloat16(), offs=ends)
        y = x.new_zeros(len(x), 8).index_add(0, order // 2, rows * scores.flatten()[order, None])
        return y.square().mean() + logits.logsumexp(-1).square().mean()


def test_own_router_and_grouped_mm():
    strategy = EXPERT_PARALLEL | {"place": [{"match": "{x,matrices}", "placements": ["shard(0)"]}]}
    assert_same_gradients(
        SortingExperts(), {"x": torch.randn(100, 16)}, strategy, tolerance=torch.finfo(torch.bfloat16).eps
    )
