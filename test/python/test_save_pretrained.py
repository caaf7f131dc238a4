"""Tests that transformers and peft load what `Trainer.save_pretrained` writes."""

import copy
import sys

import meshwright
import peft
import pytest
import torch
from regression_model import RegressionModel, create_batches
from tiny_models import create_batch_for_model, create_dp_tp_strategy, create_tiny_model
from transformers import AutoModelForCausalLM

OPTIMIZER = {"optimizer": {"type": "adamw", "lr": 0.01}}


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("name, dtype", [("gpt2", torch.float32), ("llama", torch.bfloat16)])
def test_model_loads_with_the_trained_weights(name, dtype, tmp_path, monkeypatch):
    model, batch = create_tiny_model(name).to(dtype), create_batch_for_model(name)
    trainer = meshwright.compile(model, batch, create_dp_tp_strategy(name) | OPTIMIZER)
    for shard_bytes in (4096, 1 << 30):
        monkeypatch.setattr(sys.modules["meshwright.pretrained"], "_MAX_SHARD_BYTES", shard_bytes)
        trainer.step(batch)
        trainer.save_pretrained(tmp_path)
        assert ("model.safetensors.index.json" in list_file_names(tmp_path)) == (shard_bytes == 4096)
        loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        torch.testing.assert_close(dict(loaded.state_dict()), trainer.state_dict(), rtol=0, atol=0)
    assert list_file_names(tmp_path) == ["config.json", "generation_config.json", "model.safetensors"]


def test_adapter_loads_with_the_trained_weights(tmp_path):
    base_model, batch = create_tiny_model("llama"), create_batch_for_model("llama")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM")
    trainer = meshwright.compile(peft.get_peft_model(copy.deepcopy(base_model), config), batch, OPTIMIZER)
    for _ in range(2):
        trainer.step(batch)
    (tmp_path / "README.md").write_text("notes")
    trainer.save_pretrained(tmp_path)
    assert list_file_names(tmp_path) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    assert (tmp_path / "README.md").read_text() == "notes"
    loaded = peft.PeftModel.from_pretrained(base_model, tmp_path)
    torch.testing.assert_close(dict(loaded.state_dict()), trainer.state_dict(), rtol=0, atol=0)


def test_existing_weights_are_replaced_only_on_request(tmp_path):
    model, batch = create_tiny_model("gpt2"), create_batch_for_model("gpt2")
    model.save_pretrained(tmp_path)
    weights_file = tmp_path / "model.safetensors"
    original_bytes = weights_file.read_bytes()
    trainer = meshwright.compile(model, batch, OPTIMIZER)
    trainer.step(batch)
    with pytest.raises(meshwright.InputError, match="model.safetensors exists; .* overwrite=True"):
        trainer.save_pretrained(tmp_path)
    with pytest.raises(meshwright.SaveError, match="cannot write"):
        trainer.save_pretrained(weights_file / "directory")
    assert weights_file.read_bytes() == original_bytes
    trainer.save_pretrained(tmp_path, overwrite=True)
    assert weights_file.read_bytes() != original_bytes


def test_plain_module_is_rejected(tmp_path):
    with pytest.raises(meshwright.InputError, match="RegressionModel is not a model of transformers or peft"):
        meshwright.compile(RegressionModel(), create_batches(1)[0]).save_pretrained(tmp_path)
