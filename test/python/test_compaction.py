"""Tests that packed programs compute the losses and gradients of PyTorch's padded batches."""

import os
import sys

import meshwright
import peft
import pytest
import torch
import transformers
from command_line import run_two_ranks
from meshwright import program_source
from oracle import compute_gradients, compute_loss, compute_relative_errors, train_in_pytorch
from tiny_models import TENSOR_PARALLEL_PATTERNS, TINY_SIZES, VOCABULARY_SIZE
from torch import nn

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
MODELS = {
    "llama": ("LlamaForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", WINDOWS | {"use_sliding_window": True, "tie_word_embeddings": True}),
    "gemma3": ("Gemma3ForCausalLM", WINDOWS | {"final_logit_softcapping": 5.0}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "bert": ("BertForMaskedLM", {}),
    "modernbert": ("ModernBertForMaskedLM", {"local_attention": 6}),
}
ROW_PATTERN, COLUMN_PATTERN = TENSOR_PARALLEL_PATTERNS["llama"]
DATA_PARALLEL = {
    "meshes": {"world": {"axes": ["dp"], "shape": [2]}},
    "place": [{"match": "input_ids", "placements": ["shard(0)"]}],
}
PLANS = {
    "one_rank": {},
    "zero3": DATA_PARALLEL | {"zero": {"stage": 3}, "recompute": ["*.layers.0"]},
    "tp": {
        "meshes": {"world": {"axes": ["tp"], "shape": [2]}},
        "place": [
            {"match": ROW_PATTERN.replace(".weight", "{,.base_layer}.weight"), "placements": ["shard(0)"]},
            {"match": COLUMN_PATTERN.replace(".weight", "{,.base_layer}.weight"), "placements": ["shard(1)"]},
            {"match": "*.layers.?", "placements": ["shard(1)"]},
        ],
    },
    "dp_pipeline": DATA_PARALLEL | {"pipeline": {"stages": 2}, "micro_batches": 2},
}


def create_model(name, lora_rank=0, **options):
    torch.manual_seed(0)
    class_name, model_options = MODELS[name]
    model_class = getattr(transformers, class_name)
    config = TINY_SIZES | {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.1, "max_position_embeddings": 512}
    config |= {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
    config |= {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "cls", "sep")}
    model = model_class(model_class.config_class(**config | model_options | options)).eval()
    if not lora_rank:
        return model
    model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, lora_alpha=12, target_modules="all-linear"))
    for weight in model.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.1)
    return model


def create_batch(layout, lengths=(23, 4, 17, 9, 12)):
    """Ignores the labels of about half of the tokens, and gives some masked tokens a label."""
    positions, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    tokens = torch.randint(VOCABULARY_SIZE, (len(lengths), len(positions)))
    mask = {
        "right": positions < ends,
        "left": positions.flip(0) < ends,
        "holes": (torch.rand(tokens.shape) < 0.6) | (positions == 0),
    }.get(layout, torch.ones_like(tokens, dtype=torch.bool))
    has_label = torch.rand(tokens.shape) < (0.5 if layout == "holes" else 0.5 * mask)
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(~has_label, -100)}
    if layout == "packed":
        return batch | {"position_ids": (positions + ends) % (ends // 2 + 1)}
    return batch if layout == "unmasked" else batch | {"attention_mask": mask.long()}


def assert_same_step(trainer, model, batch, tolerance=1e-4):
    loss = compute_loss(model, batch)
    errors = compute_relative_errors(trainer.gradients(batch), compute_gradients(model, loss))
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
    assert trainer.packing_size is not None
    assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=tolerance)


def compile_without_updates(model, batch, strategy=None, **options):
    return meshwright.compile(model, batch, (strategy or {}) | {"optimizer": {"lr": 0}}, **options)


@pytest.fixture
def compile_arguments(monkeypatch):
    """Lists the arguments of each compilation of a program."""
    calls, compile_program = [], program_source.compile_program

    def record_call(files, arguments):
        if "--describe-packing" not in arguments:
            calls.append(arguments)
        return compile_program(files, arguments)

    monkeypatch.setattr(program_source, "compile_program", record_call)
    return calls


@pytest.mark.parametrize("name", MODELS)
def test_padded_batches_match_pytorch(name):
    model = create_model(name)
    trainer = compile_without_updates(model, create_batch("holes", [24] * 6))
    for layout in ("right", "left", "holes", "ones"):
        assert_same_step(trainer, model, create_batch(layout))


@pytest.mark.parametrize(("name", "layout"), [("qwen3", "packed"), ("gpt2", "packed"), ("llama", "unmasked")])
def test_batch_without_attention_mask_matches_pytorch(name, layout):
    model, batch = create_model(name), create_batch(layout, [90] if layout == "packed" else [40] * 4)
    if layout == "unmasked":
        batch["labels"][:, 20:] = -100
    assert_same_step(compile_without_updates(model, batch), model, batch)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("layout", "lora_rank"), [("left", 0), ("packed", 4)])
def test_plan_matches_pytorch(plan, layout, lora_rank):
    model, batch = create_model("qwen3", lora_rank), create_batch(layout)
    assert_same_step(compile_without_updates(model, batch, PLANS[plan]), model, batch)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["right", "packed"])
@pytest.mark.parametrize(("name", "head_dim", "lora_rank"), [("qwen3", 128, 16), ("gemma3", 256, 0)])
def test_half_precision_matches_pytorch(device, name, head_dim, lora_rank, layout):
    """On a GPU, attention uses key ranges, and the adapters extend the contraction of their GEMMs."""
    model = create_model(name, lora_rank, head_dim=head_dim, hidden_size=64, initializer_range=0.03)
    batch = create_batch(layout, [300, 41, 170, 90, 260, 130, 400])
    strategy = {"precision": "bf16", "memory": {"round_frozen_weights": True}}
    trainer = compile_without_updates(model, batch, strategy, device=device)
    assert_same_step(trainer, model, batch, tolerance=3e-2)


@pytest.mark.gpu
def test_plans_match_pytorch_under_torchrun(device):
    run_two_ranks(__file__, device)


def check_plans_on_rank(device):
    """The example of each rank has other lengths, which must not give the ranks different programs."""
    torch.set_num_threads(1)
    model = create_model("qwen3", 16, head_dim=32, hidden_size=64, initializer_range=0.03)
    precision, tolerance = ("bf16", 3e-2) if device == "cuda" else ("f32", 1e-4)
    plans = [PLANS["zero3"], DATA_PARALLEL, PLANS["tp"], {"pipeline": {"stages": 2}, "micro_batches": 2}]
    for layout in ("left", "packed"):
        example = create_batch(layout, [150, 20 + 100 * int(os.environ["RANK"]), 140, 130])
        torch.manual_seed(1)
        batch = create_batch(layout, [150, 41, 77, 9])
        for plan in plans if device == "cuda" else plans[:1]:
            strategy = plan | {"precision": precision}
            trainer = compile_without_updates(model, example, strategy, device=device, timeout=60)
            assert_same_step(trainer, model, batch, tolerance)


def test_training_and_evaluation_on_changing_shapes_need_one_program_each(compile_arguments):
    model = create_model("llama")
    lengths = [(30, 25, 28), (11, 7, 19, 2, 23), (40,), (3, 3)]
    batches = [create_batch("right", x) for x in lengths]
    batches[0]["labels"] = batches[0]["input_ids"].masked_fill(batches[0]["attention_mask"] == 0, -100)
    batches[-1]["labels"] = batches[-1]["input_ids"]
    strategy = {"optimizer": {"type": "adamw", "lr": 1e-2, "clip_norm": 1.0}}
    trainer = meshwright.compile(model, batches[0], strategy)
    trained, losses = train_in_pytorch(model, batches[:3], lr=1e-2)
    assert [trainer.step(batch).loss for batch in batches[:3]] == pytest.approx(losses, rel=1e-4)
    expected = [trained(**batch).loss.item() for batch in batches[:3]]
    assert [trainer.evaluate(batch) for batch in batches[:3]] == pytest.approx(expected, rel=1e-4)
    assert len(compile_arguments) == 2
    logits = trainer.predict(batches[1])["logits"]
    assert trainer.packing_size is None
    torch.testing.assert_close(logits, trained(**batches[1]).logits, rtol=1e-3, atol=1e-3)


def test_repeated_small_batches_get_a_smaller_program(compile_arguments):
    model, small_batch = create_model("llama", num_hidden_layers=1), create_batch("right", [9, 5])
    trainer = compile_without_updates(model, create_batch("right", [30, 20, 25]))
    row_lengths = []
    for _ in range(6):
        trainer.step(small_batch)
        row_lengths.append(trainer.packing_size.row_length)
    assert row_lengths[0] > row_lengths[-1] == 16 and len(compile_arguments) == 2


def test_batch_without_padding_runs_in_its_own_shape():
    model, batch = create_model("qwen3"), create_batch("ones", [32] * 3)
    batch["labels"] = batch["input_ids"]
    trainer = compile_without_updates(model, batch)
    assert trainer.packing_size == (3, 32, 32, True)
    assert_same_step(trainer, model, batch)
    assert_same_step(trainer, model, create_batch("left", [32, 7, 20]))


def test_dropout_masks_do_not_depend_on_packing():
    model, batch = create_model("gpt2", attn_pdrop=0, resid_pdrop=0.3).train(), create_batch("left")
    packed, padded = (compile_without_updates(model, batch, {"compact_tokens": x}) for x in (True, False))
    assert packed.packing_size is not None and padded.packing_size is None
    expected = padded.gradients(batch)
    assert max(compute_relative_errors(packed.gradients(batch), expected).values()) < 1e-4
    without_dropout = compute_gradients(model, compute_loss(model.eval(), batch))
    assert max(compute_relative_errors(without_dropout, expected).values()) > 0.1


class CustomLoss(nn.Module):
    def __init__(self, compute_custom_loss):
        super().__init__()
        self.model, self.compute_custom_loss = create_model("llama", num_hidden_layers=1), compute_custom_loss

    def forward(self, input_ids, attention_mask, labels):
        return self.compute_custom_loss(self.model(input_ids, attention_mask).logits, labels)


def compute_shifted_loss(logits, labels, **options):
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


@pytest.mark.parametrize(
    ("compute_custom_loss", "is_packed"),
    [
        (lambda logits, labels: compute_shifted_loss(logits, labels, reduction="sum") / labels.numel(), True),
        (lambda logits, labels: compute_shifted_loss(logits, labels) + logits.square().mean(), False),
        (lambda logits, labels: compute_shifted_loss(logits - logits.mean(1, keepdim=True), labels), False),
        (lambda logits, labels: compute_shifted_loss(torch.cat([logits[1:], logits[:1]]), labels), False),
    ],
    ids=["shape_dependent", "second_term", "token_mean", "other_sample"],
)
def test_custom_loss_matches_pytorch_for_each_shape(compute_custom_loss, is_packed):
    module = CustomLoss(compute_custom_loss)
    batches = [create_batch("right"), create_batch("left", [9, 14])]
    trainer = compile_without_updates(module, batches[0])
    for batch in batches:
        assert trainer.step(batch).loss == pytest.approx(module(**batch).item(), rel=1e-4)
        assert (trainer.packing_size is not None) == is_packed


def test_invalid_batch_names_the_input_and_changes_nothing():
    model, batch = create_model("llama", num_hidden_layers=1), create_batch("right")
    trainer = compile_without_updates(model, batch)
    for name in ("labels", "input_ids"):
        with pytest.raises(meshwright.InputError, match=f'"{name}" holds the index 99'):
            trainer.step(batch | {name: torch.full_like(batch[name], 99)})
    with pytest.raises(meshwright.InputError, match=r'"labels" is F32.*expected a matrix of integers'):
        trainer.step(batch | {"labels": batch["labels"].float()})
    assert_same_step(trainer, model, batch)
    assert trainer.steps == 1


if __name__ == "__main__":
    check_plans_on_rank(sys.argv[1])
