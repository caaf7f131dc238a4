"""Tests behavior that differs on the CUDA back end, which is a loadable module and runs steps asynchronously."""

import json
import subprocess
from pathlib import Path

import meshwright
import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

pytestmark = pytest.mark.gpu
MESHWRIGHT = Path(meshwright.__file__).parent / "bin/meshwright"


class ScaleModule(torch.nn.Module):
    """With x = 1 and SGD at lr 0.5, each step decreases the weight and the loss by 0.5."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return (self.weight * x).sum()


FINITE_BATCH, NAN_BATCH = {"x": torch.ones(1)}, {"x": torch.full((1,), torch.nan)}


def compile_scale_module(device):
    return meshwright.compile(ScaleModule(), FINITE_BATCH, {"optimizer": {"lr": 0.5}}, device=device)


def test_llama_learns_next_token_from_token_file(device, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).train()
    tokens = torch.arange(4096) * 5 % 61
    sequences = tokens[:128].view(4, 32)
    tokens.numpy().astype("uint16").tofile(tmp_path / "tokens.bin")
    meshwright.export(model, {"input_ids": sequences, "labels": sequences}, tmp_path)
    strategy = {"precision": "bf16" if device == "cuda" else "f32", "optimizer": {"type": "adamw", "lr": 3e-3}}
    (tmp_path / "strategy.json").write_text(json.dumps(strategy))
    run_arguments = (
        f"run model.mlir --strategy strategy.json --load . --data tokens.bin --steps 60 --device {device} --save ckpt"
    )
    for command in [run_arguments, "merge ckpt -o tuned.safetensors"]:
        subprocess.run([MESHWRIGHT, *command.split()], cwd=tmp_path, check=True)
    model.load_state_dict(load_file(tmp_path / "tuned.safetensors"))
    assert model(sequences).logits.argmax(-1).equal(tokens[1:129].view(4, 32))


@pytest.mark.parametrize("later_step_count", [0, 3, 200])
def test_steps_enqueued_after_failed_step_are_discarded(device, later_step_count):
    trainer = compile_scale_module(device)
    with pytest.raises(meshwright.NonFiniteError, match="the loss is nan at step 3"):
        for batch in [FINITE_BATCH, FINITE_BATCH, NAN_BATCH] + [FINITE_BATCH] * later_step_count:
            step = trainer.step(batch)
        _ = step.loss
    step = trainer.step(FINITE_BATCH)
    assert (step.number, step.loss) == (3, -1)
    assert trainer.state_dict()["weight"].item() == -1.5


def test_save_after_unread_failure_stores_last_finite_step(device, tmp_path):
    trainer = compile_scale_module(device)
    with pytest.raises(meshwright.NonFiniteError):
        trainer.step(FINITE_BATCH)
        try:
            trainer.step(NAN_BATCH)
        finally:
            trainer.save(tmp_path)
    resumed = meshwright.compile(ScaleModule(), FINITE_BATCH, load=tmp_path, device=device)
    assert (resumed.steps, resumed.state_dict()["weight"].item()) == (1, -0.5)


def test_backend_module_exception_preserves_type(device):
    if device == "cpu":
        pytest.skip("the CPU back end is not a module")
    with pytest.raises(meshwright.RunError, match="the arena"):
        meshwright.compile(ScaleModule(), {"x": torch.empty(2**38, device="meta")}, device=device)
