"""Tests loading a Hugging Face directory into a model that has a new head or adapter."""

import copy
import json

import meshwright
import peft
import pytest
import safetensors.torch
import torch
import transformers
from oracle import compute_gradients
from tiny_models import create_batch_for_model, create_dp_tp_strategy, create_tiny_model

CLASSIFICATION_BATCH = {"input_ids": torch.arange(1, 33).reshape(4, 8), "labels": torch.tensor([0, 2, 1, 1])}


def create_meta_model(auto_class, config, **config_overrides):
    config = copy.deepcopy(config)
    config.update({"num_labels": 3, "pad_token_id": 0} | config_overrides)
    with torch.device("meta"):
        return auto_class.from_config(config).eval()


def load_classifier(directory):
    return transformers.AutoModelForSequenceClassification.from_pretrained(directory, num_labels=3, pad_token_id=0)


def read_new_names(capfd):
    (line,) = [line for line in capfd.readouterr().err.splitlines() if line.startswith("meshwright:")]
    return line.partition(" lacks: ")[2].split(", ")


def assert_same_gradients(trainer, reference, new_names, batch):
    """`reference` has the directory's weights, and receives only the weights `new_names` from `trainer`."""
    assert not reference.load_state_dict(trainer.state_dict(new_names), strict=False).unexpected_keys
    expected = compute_gradients(reference, reference(**batch)["loss"])
    torch.testing.assert_close(trainer.gradients(batch), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "saves_base_model", "expected_names"),
    [
        ("llama", False, ["score.weight"]),
        ("gpt2", True, ["score.weight"]),
        ("bert", False, ["bert.pooler.dense.weight", "bert.pooler.dense.bias", "classifier.weight", "classifier.bias"]),
    ],
)
def test_classifier_loads_backbone_and_initializes_head(name, saves_base_model, expected_names, tmp_path, capfd):
    source = create_tiny_model(name, num_hidden_layers=1)
    (source.base_model if saves_base_model else source).save_pretrained(tmp_path, max_shard_size="10KB")
    model = create_meta_model(transformers.AutoModelForSequenceClassification, source.config)
    trainer = meshwright.compile(model, CLASSIFICATION_BATCH, create_dp_tp_strategy(name), load=tmp_path)
    assert read_new_names(capfd) == expected_names
    for weight_name, weight in trainer.state_dict(expected_names).items():
        expected_deviation = source.config.initializer_range if weight_name.endswith("weight") else 0
        assert weight.square().mean().sqrt().item() == pytest.approx(expected_deviation, rel=0.3)
    assert_same_gradients(trainer, load_classifier(tmp_path), expected_names, CLASSIFICATION_BATCH)


class Regressor(torch.nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, torch.nn.Linear(32, 1)

    def forward(self, input_ids, labels):
        return {"loss": (self.head(self.backbone(input_ids).last_hidden_state).mean((1, 2)) - labels).square().mean()}


def test_head_of_a_wrapper_keeps_its_values(tmp_path, capfd):
    source = create_tiny_model("llama", num_hidden_layers=1)
    source.save_pretrained(tmp_path)
    model = Regressor(create_meta_model(transformers.AutoModel, source.config, pad_token_id=None))
    trainer = meshwright.compile(model, CLASSIFICATION_BATCH, load=tmp_path)
    assert read_new_names(capfd) == ["head.weight", "head.bias"]
    model.backbone = source.model
    assert_same_gradients(trainer, model, [], CLASSIFICATION_BATCH)
    with pytest.raises(meshwright.InputError, match='no weight "tail"'):
        trainer.state_dict(["tail"])


def test_lora_on_meta_base_starts_from_base_model_and_saves_adapter(tmp_path, capfd):
    source, batch = create_tiny_model("llama", tie_word_embeddings=True), create_batch_for_model("llama")
    source.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    base = create_meta_model(transformers.AutoModelForCausalLM, source.config)
    model = peft.get_peft_model(base, copy.deepcopy(config))
    trainer = meshwright.compile(model, batch, {"optimizer": {"type": "sgd", "lr": 0.5}}, load=tmp_path / "base")
    new_names = [name for name in model.state_dict() if ".lora_" in name]
    assert read_new_names(capfd) == [name.replace(".0.", ".*.") for name in new_names if ".0." in name]
    assert all(weight.any() == (".lora_A." in name) for name, weight in trainer.state_dict(new_names).items())
    assert_same_gradients(trainer, peft.get_peft_model(copy.deepcopy(source), config), new_names, batch)
    assert trainer.step(batch).loss == pytest.approx(source(**batch).loss.item(), rel=1e-5)
    trainer.save_pretrained(tmp_path / "adapter")
    trained_loss = peft.PeftModel.from_pretrained(source, tmp_path / "adapter")(**batch).loss.item()
    assert trainer.evaluate(batch) == pytest.approx(trained_loss, rel=1e-5)


def test_lora_classifier_initializes_head_and_resumes_from_checkpoint(tmp_path, capfd):
    source = create_tiny_model("llama", num_hidden_layers=1)
    source.model.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["v_proj"])
    base = create_meta_model(transformers.AutoModelForSequenceClassification, source.config)
    model, batch = peft.get_peft_model(base, copy.deepcopy(config)), CLASSIFICATION_BATCH
    trainer = meshwright.compile(model, batch, load=tmp_path / "base")
    new_names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert read_new_names(capfd) == [name.replace(".0.", ".*.") for name in new_names]
    assert_same_gradients(trainer, peft.get_peft_model(load_classifier(tmp_path / "base"), config), new_names, batch)
    trainer.step(batch)
    trainer.save(tmp_path / "checkpoint")
    resumed_trainer = meshwright.compile(model, batch, load=tmp_path / "checkpoint")
    assert resumed_trainer.step(batch).loss == trainer.step(batch).loss


def test_directory_of_another_model_is_rejected(tmp_path):
    source = create_tiny_model("llama", num_hidden_layers=1)
    for name, model in [
        ("gpt2", create_tiny_model("gpt2")),
        ("wide", create_tiny_model("llama", intermediate_size=64)),
        ("no_norm", source),
    ]:
        model.save_pretrained(tmp_path / name)
    weights = {name: x for name, x in source.state_dict().items() if name != "model.norm.weight"}
    safetensors.torch.save_file(weights, tmp_path / "no_norm/model.safetensors")
    source.save_pretrained(tmp_path / "no_shard", max_shard_size="10KB")
    shard = json.loads((tmp_path / "no_shard/model.safetensors.index.json").read_text())["weight_map"][
        "model.norm.weight"
    ]
    (tmp_path / "no_shard" / shard).unlink()
    source.save_pretrained(tmp_path / "complete")

    model = create_meta_model(transformers.AutoModelForSequenceClassification, source.config)
    for path, message in [
        ("gpt2", 'there is no weight "model[.]'),
        ("wide", "but the model needs"),
        ("no_norm", 'there is no weight "model.norm.weight"'),
        ("no_shard", shard),
        ("complete/model.safetensors", 'there is no weight "score.weight"'),
    ]:
        with pytest.raises(meshwright.InputError, match=message):
            meshwright.compile(model, CLASSIFICATION_BATCH, load=tmp_path / path)
    model.score.weight.detach().mul_(2).add_(1)
    with pytest.raises(meshwright.InputError, match=r'no weight "score\.weight".*initializer is unknown'):
        meshwright.compile(model, CLASSIFICATION_BATCH, load=tmp_path / "complete")
