"""Tests training and evaluation on batches whose shapes differ from the example's."""

import copy
import functools

import meshwright
import pytest
import torch
from sequence_model import (
    ZERO3_TP_STRATEGY,
    SequenceModel,
    assert_same_weights,
    create_batches,
    train_compiled,
    train_eagerly,
)
from transformers import LlamaConfig, LlamaForCausalLM

SGD_STRATEGY = {"optimizer": {"lr": 0.1, "momentum": 0.9}}
STRATEGIES = {
    "one": pytest.param({}, marks=pytest.mark.gpu),
    "zero3": ZERO3_TP_STRATEGY,
    "zero2": ZERO3_TP_STRATEGY | {"zero": {"stage": 2, "axis": "dp"}, "micro_batches": 2},
    "pipeline": {"pipeline": {"stages": 2}, "micro_batches": 2},
}


def train_reference(batches):
    module = SequenceModel()
    return module, train_eagerly(module, batches, [torch.optim.SGD(module.parameters(), **SGD_STRATEGY["optimizer"])])


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_training_and_evaluation_at_changing_shapes_match_pytorch(strategy, device):
    batches = create_batches([(4, 12), (8, 3), (4, 20), (8, 3), (4, 12), (4, 20)])
    trainer = meshwright.compile(SequenceModel(), batches[0], SGD_STRATEGY | strategy, device=device)
    for count, batch in enumerate(batches, start=1):
        reference, losses = train_reference(batches[:count])
        assert trainer.step(batch).loss == pytest.approx(losses[-1], rel=2e-5)
        for held_out in batches[count - 2 : count]:
            torch.testing.assert_close(trainer.predict(held_out), reference(**held_out), rtol=1e-4, atol=1e-5)
    assert_same_weights(trainer, reference)


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_predict_without_labels(strategy, device):
    module, (example, batch) = SequenceModel(), create_batches([(4, 3), (8, 12)])
    trainer = meshwright.compile(module, example, strategy, device=device)
    assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
    assert_close(trainer.predict({"ids": batch["ids"]}), {"output": module(batch["ids"])})
    assert_close(trainer.predict(batch), module(**batch))
    with pytest.raises(meshwright.InputError, match=r"without \['ids'\]: .*missing 1 required"):
        trainer.predict({"labels": batch["labels"]})
    with pytest.raises(meshwright.InputError, match='the batch has no "labels"'):
        trainer.evaluate({"ids": batch["ids"]})


def test_predict_omits_trailing_positional_arguments():
    module, (batch,) = SequenceModel(), create_batches([(4, 3)])
    trainer = meshwright.compile(module, tuple(batch.values()))
    torch.testing.assert_close(trainer.predict([batch["ids"]]), {"output": module(batch["ids"])})


@pytest.mark.parametrize("strategy", ["zero2", "pipeline"])
def test_short_last_batch_is_divided_unevenly(strategy):
    batches = create_batches([(4, 12), (3, 12), (1, 12), (4, 12)])
    trainer = meshwright.compile(SequenceModel(), batches[0], SGD_STRATEGY | STRATEGIES[strategy])
    reference, losses = train_reference(batches)
    assert train_compiled(trainer, batches) == pytest.approx(losses, rel=2e-5)
    assert_same_weights(trainer, reference)


@pytest.mark.gpu
def test_more_shapes_than_the_session_keeps_loaded(device):
    batches = create_batches([(2 + index * 40, 9) for index in range(18)] * 2)
    trainer = meshwright.compile(SequenceModel(), batches[0], SGD_STRATEGY, device=device)
    reference, losses = train_reference(batches)
    assert train_compiled(trainer, batches) == pytest.approx(losses, rel=2e-5)
    assert_same_weights(trainer, reference)


def test_checkpoint_resumes_with_another_example_shape(tmp_path):
    batches = create_batches()
    trainer = meshwright.compile(SequenceModel(), batches[0], SGD_STRATEGY | ZERO3_TP_STRATEGY)
    losses = train_compiled(trainer, batches[:4])
    trainer.save(tmp_path / "checkpoint")
    for start, end in [(4, 5), (5, 8)]:
        trainer = meshwright.compile(SequenceModel(), batches[start], SGD_STRATEGY, load=tmp_path / "checkpoint")
        losses += train_compiled(trainer, batches[start:end])
        trainer.save(tmp_path / "checkpoint")
    assert losses == pytest.approx(train_reference(batches)[1], rel=2e-5)


def test_new_shape_uses_the_module_as_it_was_compiled():
    module, batches = SequenceModel(), create_batches([(4, 3), (4, 4), (4, 5), (4, 6)])
    trainer = meshwright.compile(module, batches[0], SGD_STRATEGY)
    module.eval().requires_grad_(False)
    module.note = "an attribute that forward does not read"
    with torch.inference_mode(), torch.autocast("cpu"):
        losses = train_compiled(trainer, batches[:2])
    assert not module.training and not module.up.weight.requires_grad
    module.temperature = 2.0
    with pytest.raises(meshwright.InputError, match=r"changed since compile, in module\.temperature"):
        trainer.step(batches[2])
    module.temperature = 1.0
    losses += train_compiled(trainer, batches[2:3])
    assert losses == pytest.approx(train_reference(batches[:3])[1], rel=2e-5)
    module.positions.add_(1)
    with pytest.raises(meshwright.InputError, match=r"changed since compile, in module\.positions"):
        trainer.step(batches[3])


@pytest.mark.gpu
def test_save_after_a_failed_step_at_another_shape_keeps_the_last_good_step(device, tmp_path):
    batches = create_batches([(4, 12), (6, 3), (6, 3)])
    trainer = meshwright.compile(SequenceModel(), batches[0], SGD_STRATEGY, device=device)
    train_compiled(trainer, batches[:2])
    with pytest.raises(meshwright.InputError, match="ids|index"):
        try:
            trainer.step(batches[2] | {"ids": batches[2]["ids"] + 20})
        finally:
            trainer.save(tmp_path / "checkpoint")
    resumed = meshwright.compile(SequenceModel(), batches[0], SGD_STRATEGY, device=device, load=tmp_path / "checkpoint")
    assert resumed.steps == 2
    assert_same_weights(resumed, train_reference(batches[:2])[0])


@pytest.mark.gpu
def test_bf16_llama_with_dynamic_lengths_follows_pytorch(device):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).train().bfloat16()
    reference = copy.deepcopy(model).float()
    shapes = [(2, 16), (3, 128), (1, 37)] if device == "cuda" else [(2, 16), (1, 37)]
    tokens = [torch.arange(rows * length).view(rows, length) * 5 % 61 for rows, length in shapes * 3]
    batches = [{"input_ids": ids, "labels": ids} for ids in tokens]
    trainer = meshwright.compile(model, batches[0], optimizer=torch.optim.AdamW(model.parameters()), device=device)
    expected = train_eagerly(reference, batches, [torch.optim.AdamW(reference.parameters())])
    losses = train_compiled(trainer, batches)
    assert losses == pytest.approx(expected, rel=1e-2)
    # The strategy's precision defaults to the module's dtype.
    assert losses != pytest.approx(expected, rel=1e-6)
