"""Runs the code blocks of the guides. Unless MESHWRIGHT_PRETRAINED is set, a tiny model replaces the download."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import meshwright
import torch
import transformers
from regression_model import RegressionModel, create_batches
from tiny_models import create_tiny_model
from tokenizers.pre_tokenizers import ByteLevel

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def read_code_blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS_DIRECTORY / page).read_text())


def test_fine_tuning_guide_reduces_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(meshwright.__file__).with_name("bin")), prepend=os.pathsep)
    shutil.copy(DOCS_DIRECTORY / "reference/commands.md", "train.txt")
    if not os.environ.get("MESHWRIGHT_PRETRAINED"):
        vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
        transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("distilbert/distilgpt2")
        create_tiny_model("gpt2", vocab_size=len(vocabulary)).save_pretrained("distilbert/distilgpt2")

    namespace = {}
    for language, code in read_code_blocks("guide/fine-tuning.md"):
        if language == "python":
            exec(code, namespace)
        elif language == "json":
            Path("strategy.json").write_text(code)
        else:
            subprocess.run(["bash", "-ec", code], check=True)

    assert namespace["after"] < namespace["before"] - 0.01
    rows = namespace["rows"][:4]
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    torch.testing.assert_close(reloaded(rows, labels=rows).loss, namespace["after"])


def test_training_loop_guide_trains_and_saves_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("strategy.json").write_text('{"optimizer": {"clip_norm": 1.0}}')
    model, (validation_batch,) = RegressionModel(), create_batches(1)
    samples = [
        {name: tensor[index] for name, tensor in batch.items()} for batch in create_batches(10) for index in range(4)
    ]
    loader = torch.utils.data.DataLoader(samples, batch_size=4, shuffle=True, drop_last=True)
    code, *_ = [code for language, code in read_code_blocks("guide/training-loop.md") if language == "python"]
    exec(
        code, {"meshwright": meshwright, "torch": torch, "model": model, "loader": loader, "held_out": validation_batch}
    )

    step_number, _, validation_loss = capsys.readouterr().out.split()
    assert step_number == "10"
    torch.testing.assert_close(model(**validation_batch)["loss"], torch.tensor(float(validation_loss)))
    assert Path("checkpoint/index.json").exists()


def test_training_loop_guide_loads_pretrained_backbone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("strategy.json").write_text("{}")
    source = create_tiny_model("llama", num_hidden_layers=1, pad_token_id=0)
    source.save_pretrained("base")
    example = {"input_ids": torch.tensor([[1, 2, 3], [4, 5, 0]]), "labels": torch.tensor([2, 0])}
    namespace = {"meshwright": meshwright, "torch": torch, "transformers": transformers}
    namespace |= {"directory": "base", "example": example}
    *_, code = [code for language, code in read_code_blocks("guide/training-loop.md") if language == "python"]
    exec(code, namespace)
    weights = namespace["trainer"].state_dict()
    assert weights["score.weight"].shape == (3, 32)
    torch.testing.assert_close(weights["model.embed_tokens.weight"], source.model.embed_tokens.weight)
