"""Tests how frozen weights are stored: in half precision, sharded by ZeRO, and outside checkpoints."""

import json
import shutil

import meshwright
import peft
import pytest
import safetensors.torch
import torch
import transformers
from command_line import run_meshwright
from tiny_models import create_batch_for_model, create_tiny_model

ZERO_3 = {
    "meshes": {"world": {"axes": ["dp"], "shape": [2]}},
    "place": [{"match": "input_ids", "placements": ["shard(0)"]}],
    "zero": {"stage": 3},
}
ADAMW = {"optimizer": {"type": "adamw", "lr": 1e-2}}


def add_adapters(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def read_entries(checkpoint):
    return {x["name"]: x for x in json.loads((checkpoint / "index.json").read_text())["tensors"]}


def test_half_precision_matrices_are_stored_once_and_sharded(tmp_path):
    model, batch = add_adapters(create_tiny_model("llama").bfloat16()), create_batch_for_model("llama")
    # A frozen embedding would round the residual stream too.
    model.get_input_embeddings().requires_grad_(True)
    trainer = meshwright.compile(model, batch, ZERO_3 | ADAMW)
    unrounded = meshwright.compile(model, batch, ZERO_3 | ADAMW | {"memory": {"round_frozen_weights": False}})
    assert [trainer.step(batch).loss for _ in range(2)] == [unrounded.step(batch).loss for _ in range(2)]
    trainer.save(tmp_path / "checkpoint")
    entries = read_entries(tmp_path / "checkpoint")
    frozen = {name: x for name, x in model.named_parameters() if not x.requires_grad}
    assert all(entries[name]["type"] == ("BF16" if x.dim() == 2 else "F32") for name, x in frozen.items())
    assert len({piece["file"] for x in entries.values() if x["type"] == "BF16" for piece in x["pieces"]}) == 2
    torch.testing.assert_close(trainer.state_dict(frozen), frozen, rtol=0, atol=0)


def test_freezing_on_resume_keeps_the_master_weights(tmp_path):
    model, batch = create_tiny_model("llama", num_hidden_layers=1).bfloat16(), create_batch_for_model("llama")
    trainer = meshwright.compile(model, batch, ADAMW)
    trainer.step(batch)
    trainer.save(tmp_path / "first")
    model.lm_head.requires_grad_(False)
    meshwright.compile(model, batch, ADAMW, load=tmp_path / "first").save(tmp_path / "second")
    first, second = (read_entries(tmp_path / name)["lm_head.weight"] for name in ("first", "second"))
    assert second["type"] == "F32" and first["pieces"][0]["checksum"] == second["pieces"][0]["checksum"]


@pytest.fixture
def start_trainer(tmp_path):
    """Saves a base model to tmp_path/base. Returns a function that compiles it with adapters."""
    create_tiny_model("llama", num_hidden_layers=1).bfloat16().save_pretrained(tmp_path / "base")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "base")
    batch = create_batch_for_model("llama")

    def compile_model(load, strategy=None):
        with torch.device("meta"):
            model = add_adapters(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
        return meshwright.compile(model, batch, ADAMW | (strategy or {}), load=tmp_path / load), batch

    return compile_model


def list_stored_matrices(checkpoint):
    entries = read_entries(checkpoint).items()
    return [name for name, x in entries if len(x["shape"]) == 2 and "lora_" not in name and "in_base" not in x]


def test_checkpoint_refers_to_the_base_and_resumes(tmp_path, start_trainer):
    trainer, batch = start_trainer("base", ZERO_3)
    trainer.step(batch)
    trainer.save(tmp_path / "first")
    assert list_stored_matrices(tmp_path / "first") == []
    stored_bytes = sum(path.stat().st_size for path in (tmp_path / "first").glob("*.safetensors"))
    assert stored_bytes < (tmp_path / "base/model.safetensors").stat().st_size / 2

    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(meshwright.InputError, match=f'needs the frozen weights of the model in "{tmp_path}/base"'):
        start_trainer("first")
    (tmp_path / "first/base").symlink_to(tmp_path / "moved")
    resumed, _ = start_trainer("first")
    state = trainer.state_dict()
    torch.testing.assert_close(resumed.state_dict(), state, rtol=0, atol=0)
    resumed.save(tmp_path / "second")
    assert list_stored_matrices(tmp_path / "second") == []
    assert run_meshwright(tmp_path, "merge", "second", "-o", "merged.safetensors").returncode == 0
    merged = safetensors.torch.load_file(tmp_path / "merged.safetensors")
    torch.testing.assert_close(merged, state, rtol=0, atol=0, check_dtype=False)

    weights = safetensors.torch.load_file(tmp_path / "moved/model.safetensors")
    weights["lm_head.weight"][-1, -1] += 1
    safetensors.torch.save_file(weights, tmp_path / "moved/model.safetensors")
    with pytest.raises(meshwright.InputError, match=r'"lm_head\.weight" differs from the frozen weight'):
        start_trainer("second")


def test_checkpoint_stores_the_weights_that_the_base_no_longer_has(tmp_path, start_trainer):
    trainer, _ = start_trainer("base")
    name = "base_model.model.lm_head.weight"
    trainer.load_state_dict({name: trainer.state_dict([name])[name] * 2}, strict=False)
    trainer.save(tmp_path / "first")
    assert list_stored_matrices(tmp_path / "first") == [name]
    shutil.rmtree(tmp_path / "base")
    trainer.save(tmp_path / "second")
    torch.testing.assert_close(start_trainer("second")[0].state_dict(), trainer.state_dict(), rtol=0, atol=0)


def test_adapters_of_llama_70b_fit_on_eight_gpus_with_zero_3():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    tokens = torch.zeros(8, 1024, dtype=torch.long)
    fixed_keys = ZERO_3 | ADAMW | {"meshes": {"world": {"axes": ["dp"], "shape": [8]}}}
    strategy = meshwright.plan(model, {"input_ids": tokens, "labels": tokens}, {"gpus_per_host": 8}, fixed_keys)
    assert strategy["meshes"] == fixed_keys["meshes"] and "pipeline" not in strategy
