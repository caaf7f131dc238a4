"""Tests examples/chat_fine_tuning/train.py and its guide, with a tiny local model."""

import re
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny_models import create_tiny_model
from tokenizers.pre_tokenizers import ByteLevel

ROOT = Path(__file__).parents[2]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
MESSAGES = [
    {"role": role, "content": content}
    for role, content in [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"), ("user", "e")]
]


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "examples/chat_fine_tuning/train.py"))


@pytest.fixture
def tokenizer():
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=TEMPLATE)


def decode_samples(script, tokenizer, max_length=100):
    """Returns the text of each sample of MESSAGES, and that of its labels."""
    return [
        (tokenizer.decode(sample["input_ids"]), tokenizer.decode([x for x in sample["labels"] if x != -100]))
        for sample in script["create_samples"](tokenizer, MESSAGES, max_length)
    ]


def test_only_assistant_turns_have_labels(script, tokenizer):
    end = tokenizer.eos_token
    assert decode_samples(script, tokenizer) == [
        (f"user:a{end}assistant:b{end}user:c{end}assistant:d{end}", f"b{end}d{end}")
    ]
    assert decode_samples(script, tokenizer, 18) == [(f"user:a{end}assistant:b", "b")]
    assert decode_samples(script, tokenizer, 17) == []


def test_template_that_rewrites_earlier_turns_gives_one_sample_per_turn(script, tokenizer):
    prefix = "{% if loop.last and message.role == 'assistant' %}think {% endif %}"
    tokenizer.chat_template = TEMPLATE.replace(":{{", f":{prefix}{{{{").replace("<|endoftext|>", ";")
    assert decode_samples(script, tokenizer) == [
        ("user:a;assistant:think b;", "think b;"),
        ("user:a;assistant:b;user:c;assistant:think d;", "think d;"),
    ]


@pytest.mark.parametrize(
    ("text", "message"), [('\n{"text": "a"}', "data.jsonl:2: KeyError"), ('{"messages": []}', "no assistant turn")]
)
def test_invalid_data_is_reported(script, tokenizer, tmp_path, text, message):
    (tmp_path / "data.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=message):
        script["read_samples"](tmp_path / "data.jsonl", tokenizer, 100)


def test_guide_lists_every_option(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--overwrite"])
    options = {"--" + name.replace("_", "-") for name in vars(script["parse_arguments"]())}
    assert set(re.findall(r"`(--[\w-]+)`", (ROOT / "docs/guide/chat-fine-tuning.md").read_text())) == options


@pytest.mark.parametrize("options", [[], ["--full"]], ids=["lora", "full"])
def test_saved_model_has_lower_loss(script, tokenizer, tmp_path, monkeypatch, capsys, options):
    monkeypatch.chdir(tmp_path)
    model = create_tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    Path("data.jsonl").write_text(re.search(r"(?m)^{.*\n", (ROOT / "docs/guide/chat-fine-tuning.md").read_text())[0])
    batch = {
        name: torch.tensor([x]) for name, x in script["read_samples"](Path("data.jsonl"), tokenizer, 64)[0].items()
    }
    initial_loss = model(**batch).loss.item()

    monkeypatch.setattr(
        sys, "argv", ["train.py", "--model=base", "--data=data.jsonl", "--epochs=20", "--learning-rate=0.02", *options]
    )
    script["main"]()

    output = capsys.readouterr().out
    assert float(re.search(r"step 1/20: loss (.*)", output)[1]) == pytest.approx(initial_loss, abs=1e-4)
    assert "\nassistant: " in output
    loader = transformers.AutoModelForCausalLM if options else peft.AutoPeftModelForCausalLM
    assert loader.from_pretrained("tuned")(**batch).loss < initial_loss - 1
    with pytest.raises(SystemExit):
        script["main"]()
    assert "pass --overwrite" in capsys.readouterr().err
