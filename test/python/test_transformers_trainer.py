"""Compares meshwright.transformers.Trainer with transformers.Trainer on tiny random models."""

import dataclasses
import subprocess
import sys

import meshwright
import peft
import pytest
import torch
import transformers
import transformers_worker
from command_line import run_two_ranks
from meshwright.transformers import Trainer
from meshwright.transformers.arguments import SUPPORTED_FIELDS, UNSUPPORTED_FIELDS
from meshwright.transformers.lengths import can_pad_between_processes, round_batch, round_length
from tiny_models import TINY_SIZES, VOCABULARY_SIZE, create_dp_tp_strategy, create_tiny_model
from transformers_worker import (
    collate_samples,
    compute_accuracy,
    create_llama,
    create_samples,
    create_trainer,
    read_logs,
)

TOLERANCES = {"rtol": 1e-4, "atol": 2e-5}
SAVE_OPTIONS = {"save_strategy": "steps", "save_steps": 2}


class BigramModel(torch.nn.Module):
    """A module that is not from transformers, and compiles quickly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lm_head = torch.nn.Embedding(VOCABULARY_SIZE, VOCABULARY_SIZE)

    def forward(self, input_ids, labels):
        logits = self.lm_head(input_ids)
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def train_both(tmp_path, create_model=create_llama, options=None, mixin=None, strategy=None, **keywords):
    """Trains with both classes, asserts equal logs and weights, and returns the actual and the expected trainer."""
    trainers = []
    for name, base, extra in [("actual", Trainer, {"strategy": strategy}), ("expected", transformers.Trainer, {})]:
        trainer_class = type("CustomTrainer", (mixin, base), {}) if mixin else base
        trainers.append(create_trainer(trainer_class, tmp_path / name, create_model(), options, **keywords, **extra))
        trainers[-1].train()
    assert_same_results(*trainers)
    return trainers


def assert_same_results(actual, expected):
    assert read_logs(actual) == pytest.approx(read_logs(expected), rel=1e-4)
    assert_same_weights(actual.model, expected.model)


def assert_same_weights(actual, expected, tolerances=TOLERANCES):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), check_device=False, **tolerances)


def assert_same_predictions(actual, expected, samples):
    actual_output, expected_output = actual.predict(samples), expected.predict(samples)
    torch.testing.assert_close(actual_output[:2], expected_output[:2], rtol=1e-3, atol=1e-4)
    actual_loss, expected_loss = (output.metrics.get("test_loss", 0) for output in (actual_output, expected_output))
    assert actual_loss == pytest.approx(expected_loss, rel=1e-4)


def remove_labels(samples):
    return [{name: value for name, value in sample.items() if name != "labels"} for sample in samples]


@pytest.mark.gpu
def test_training_evaluation_and_best_checkpoint_match_transformers(tmp_path, device):
    options = SAVE_OPTIONS | {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "logging_steps": 2}
    options |= {"max_steps": 7, "warmup_steps": 2, "lr_scheduler_type": "cosine", "use_cpu": device == "cpu"}
    options |= {"load_best_model_at_end": True, "save_total_limit": 2, "include_num_input_tokens_seen": "non_padding"}
    actual, expected = train_both(tmp_path, options=options, compute_metrics=compute_accuracy)
    assert actual.model.device.type == "cpu"
    assert actual.state.best_global_step == expected.state.best_global_step < 7
    assert {x.name for x in (tmp_path / "actual").iterdir()} == {x.name for x in (tmp_path / "expected").iterdir()}
    assert_same_predictions(actual, expected, create_samples(8))
    assert_same_predictions(actual, expected, remove_labels(create_samples(4)))
    actual.save_model(tmp_path / "model")
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), expected.model)


def test_accumulation_weights_batches_by_label_count_under_a_strategy(tmp_path):
    # An epoch has 6 batches, so its second step has only 2.
    options = {"gradient_accumulation_steps": 4, "max_steps": 3, "gradient_checkpointing": True, "max_grad_norm": 0.5}
    strategy = create_dp_tp_strategy("llama") | {"zero": {"stage": 3}, "micro_batches": 2}
    actual, _ = train_both(tmp_path, options=options, strategy=strategy)
    with actual._compiled_model.use_runtime() as runtime:
        assert runtime.strategy["recompute"] == ["model.layers.0"]


def create_classifier():
    torch.manual_seed(0)
    sizes = TINY_SIZES | {"num_hidden_layers": 1, "vocab_size": VOCABULARY_SIZE, "max_position_embeddings": 14}
    # The number of labels equals the padded length, so that cropping the wrong dimension would be noticed.
    config = transformers.BertConfig(**sizes, num_labels=14, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return transformers.BertForSequenceClassification(config)


def test_classifier_with_accumulation_and_label_smoothing_matches_transformers(tmp_path):
    samples = [sample | {"labels": sample["input_ids"][0] % 14} for sample in create_samples(16)]
    options = {"gradient_accumulation_steps": 2, "max_steps": 2, "label_smoothing_factor": 0.1, "max_grad_norm": 0}
    actual, expected = train_both(tmp_path, create_classifier, options, train_dataset=samples)
    assert_same_predictions(actual, expected, samples[:4])


def test_encoder_decoder_padding_preserves_loss_and_outputs(tmp_path):
    sizes = {"vocab_size": VOCABULARY_SIZE, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    inputs = collate_samples([sample | {"labels": sample["labels"][2:]} for sample in create_samples(4)])
    batch = round_batch(inputs, create_trainer(Trainer, tmp_path, model))
    assert {tensor.shape[1] for tensor in batch.inputs.values()} == {16}
    outputs, expected = model(**batch.inputs), model(**inputs)
    for name in ("loss", "logits", "encoder_last_hidden_state"):
        torch.testing.assert_close(batch.crop_output(name, outputs[name]), expected[name])


class PenaltyMixin:
    """Adds a term that depends on the padded positions."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.penalty_weight = 0.5

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs["loss"] + self.penalty_weight * outputs["logits"].square().mean()
        return (loss, outputs) if return_outputs else loss


def test_overridden_compute_loss_is_traced_and_retraced_after_a_change(tmp_path):
    samples = create_samples(4)
    actual, expected = train_both(tmp_path, BigramModel, {"max_steps": 2}, mixin=PenaltyMixin, train_dataset=samples)
    for trainer in (actual, expected):
        trainer.penalty_weight = 2.0
        trainer.train()
    assert_same_results(actual, expected)


@pytest.mark.parametrize(
    ("side_effect", "message"),
    [
        (lambda trainer: trainer.state.global_step, "compute_loss uses self.state"),
        (lambda trainer: setattr(trainer, "call_count", 1), "compute_loss assigns self.call_count"),
        (lambda trainer: trainer.label_names.append("mask"), "compute_loss modifies self.label_names"),
    ],
)
def test_compute_loss_with_a_side_effect_is_rejected(tmp_path, side_effect, message):
    class CustomTrainer(Trainer):
        def compute_loss(self, *arguments, **keywords):
            side_effect(self)
            return super().compute_loss(*arguments, **keywords)

    with pytest.raises(meshwright.ExportError, match=message):
        create_trainer(CustomTrainer, tmp_path, BigramModel()).train()


def test_callback_reads_and_writes_current_weights(tmp_path):
    class ShrinkCallback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **keywords):
            if state.global_step == 2:
                state.log_history.append({"step": 2, "probe": model(torch.tensor([[1, 2]])).logits.norm().item()})
                model.cpu().lm_head.weight.data.mul_(0.5)

    samples = create_samples(16)
    samples[4:8] = [sample | {"labels": torch.full_like(sample["labels"], -100)} for sample in samples[4:8]]
    options = {"train_sampling_strategy": "sequential", "logging_steps": 4}
    train_both(tmp_path, options=options, callbacks=[ShrinkCallback()], train_dataset=samples)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda trainer: trainer.model.lm_head.weight.grad, "uses the grad of a parameter"),
        (lambda trainer: trainer.model.lm_head.requires_grad_(False), 'requires_grad of "lm_head.weight" has changed'),
        (lambda trainer: setattr(trainer, "label_smoother", print), "self.label_smoother has changed during training"),
    ],
)
def test_unsupported_callback_is_rejected_and_model_keeps_last_step(tmp_path, action, message):
    class CustomCallback(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            action(trainer)

    trainer = create_trainer(Trainer, tmp_path, BigramModel(), callbacks=[CustomCallback()])
    with pytest.raises(meshwright.InputError, match=message):
        trainer.train()
    assert not torch.equal(trainer.model.lm_head.weight, BigramModel().lm_head.weight)


def test_resumed_bf16_model_with_dropout_repeats_the_run_exactly(tmp_path):
    def create_model():
        return create_tiny_model("gpt2", num_hidden_layers=1).bfloat16()

    first = create_trainer(Trainer, tmp_path, create_model(), SAVE_OPTIONS)
    first.train()
    resumed = create_trainer(Trainer, tmp_path, create_model(), SAVE_OPTIONS)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.state.log_history[:4] == first.state.log_history[:4]
    assert_same_weights(resumed.model, first.model, {"rtol": 0, "atol": 0})


def test_meta_model_resumes_a_transformers_checkpoint_and_saves_the_best_model(tmp_path):
    options = SAVE_OPTIONS | {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "max_steps": 6}
    expected = create_trainer(transformers.Trainer, tmp_path / "expected", options=options)
    expected.train()
    with torch.device("meta"):
        model = create_llama()
    actual = create_trainer(Trainer, tmp_path / "actual", model, options)
    actual.train(str(tmp_path / "expected/checkpoint-2"))
    assert actual.state.log_history[-3] == pytest.approx(expected.state.log_history[-3], rel=1e-4)
    actual.save_model(tmp_path / "model")
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), expected.model)


def test_peft_model_matches_transformers_and_resumes_from_its_adapter(tmp_path):
    def create_model():
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(create_llama(), config)

    options = SAVE_OPTIONS | {"gradient_checkpointing": True}
    actual, expected = train_both(tmp_path, create_model, options)
    checkpoint = tmp_path / "actual/checkpoint-2"
    assert {x.name for x in checkpoint.iterdir()} == {x.name for x in (tmp_path / "expected/checkpoint-2").iterdir()}
    resumed = create_trainer(Trainer, tmp_path / "resumed", create_model(), options)
    resumed.train(str(checkpoint))
    assert_same_weights(resumed.model, expected.model)
    with actual.model.disable_adapter(), expected.model.disable_adapter():
        assert actual.evaluate()["eval_loss"] == pytest.approx(expected.evaluate()["eval_loss"], rel=1e-5)


def test_untrained_model_predicts_without_labels_and_then_evaluates(tmp_path):
    actual, expected = (
        create_trainer(cls, tmp_path, create_tiny_model("llama", num_hidden_layers=1, output_hidden_states=True))
        for cls in (Trainer, transformers.Trainer)
    )
    assert_same_predictions(actual, expected, remove_labels(create_samples(4)))
    assert actual.evaluate()["eval_loss"] == pytest.approx(expected.evaluate()["eval_loss"], rel=1e-5)


def test_fp16_overflow_does_not_advance_the_scheduler(tmp_path):
    trainer = create_trainer(Trainer, tmp_path, options={"fp16": True}, strategy={"loss_scale": {"initial": 2**30}})
    trainer.train()
    assert [entry["learning_rate"] for entry in trainer.state.log_history[:4]] == [1e-2] * 4
    assert_same_weights(trainer.model, create_llama(), {"rtol": 0, "atol": 0})


def test_every_training_argument_is_classified():
    names = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    assert not names - SUPPORTED_FIELDS - UNSUPPORTED_FIELDS.keys()


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({"neftune_noise_alpha": 5.0}, {}, "neftune_noise_alpha=5.0 is not supported"),
        ({"torch_compile": True}, {}, "torch_compile=True is not supported"),
        ({"debug": "underflow_overflow"}, {}, "debug=.*underflow_overflow"),
        ({"optim": "adafactor"}, {}, "optim='adafactor' is not supported"),
        ({"gradient_checkpointing_kwargs": {"offload": True}}, {}, 'remove "offload"'),
        ({"accelerator_config": {"dispatch_batches": True}}, {}, "dispatch_batches"),
        ({"bf16_full_eval": True}, {}, "bf16_full_eval=True needs bf16=True"),
        ({"bf16": True}, {"strategy": {"precision": "f32"}}, "\"precision\" is 'f32' in the strategy"),
        ({}, {"strategy": {"optimizer": {"clip_norm": 2}}}, "set only max_grad_norm"),
        ({}, {"strategy": {"optimizer": {"schedule": {}}}}, "set only lr_scheduler_type"),
        ({}, {"load": "weights"}, "create it on the meta device"),
    ],
)
def test_unsupported_argument_is_rejected_by_name(tmp_path, options, keywords, message):
    with pytest.raises(meshwright.InputError, match=message):
        create_trainer(Trainer, tmp_path, options=options, **keywords)


def test_overridden_training_step_is_rejected_by_name(tmp_path):
    class CustomTrainer(Trainer):
        def training_step(self, *arguments):
            return super().training_step(*arguments)

    with pytest.raises(meshwright.InputError, match="CustomTrainer overrides training_step"):
        create_trainer(CustomTrainer, tmp_path)


def test_optimizer_with_an_eval_method_is_rejected(tmp_path):
    optimizer_class = type("ScheduleFreeSGD", (torch.optim.SGD,), {"eval": lambda self: None})
    trainer = create_trainer(Trainer, tmp_path, BigramModel(), optimizer_cls_and_kwargs=(optimizer_class, {}))
    with pytest.raises(meshwright.InputError, match="ScheduleFreeSGD has an eval method"):
        trainer.train()


def test_lengths_are_rounded_to_few_sizes_only_where_padding_is_exact(tmp_path):
    sizes = [16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024]
    assert [round_length(x) for x in range(1, 1025)] == [min(y for y in sizes if y >= x) for x in range(1, 1025)]
    batch, trainer = collate_samples(create_samples(4)), create_trainer(Trainer, tmp_path)
    assert round_batch(batch, trainer).inputs["labels"].shape == (4, 16)
    assert round_batch(batch | {"start_positions": torch.zeros(4)}, trainer).inputs["labels"] is batch["labels"]
    trainer.model = type("CustomModel", (type(trainer.model),), {})(trainer.model.config)
    assert round_batch(batch, trainer).inputs["labels"] is batch["labels"]
    assert not can_pad_between_processes(trainer)


def test_importing_meshwright_does_not_import_transformers():
    code = "import sys, meshwright; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_torchrun_job_matches_transformers(tmp_path):
    messages = run_two_ranks(transformers_worker.__file__, tmp_path)
    # Neither saving nor predicting makes the trainer compile again.
    assert messages.count("meshwright: planned the strategy {") == 1
    for rank in range(2):
        expected, actual = torch.load(tmp_path / f"{rank}.pt")
        assert actual[0] == pytest.approx(expected[0], rel=1e-4)
        torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-3, atol=1e-4)
