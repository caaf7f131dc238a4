"""Tests `compile` and `Trainer`: steps, evaluation, state transfer, checkpoints and error recovery."""

import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import meshwright
import pytest
import safetensors.torch
import torch
import torchrun_planned_worker
from command_line import run_meshwright, run_two_ranks
from oracle import compute_gradients, train_in_pytorch
from regression_model import ADAMW_STRATEGY, ZERO3_STRATEGY, RegressionModel, create_batches
from sequence_model import train_eagerly

WORKER_SCRIPT = Path(__file__).with_name("torchrun_worker.py")


def test_training_evaluation_and_copy_to_match_pytorch():
    module, batches = RegressionModel(), create_batches(70)
    reference_module, losses = train_in_pytorch(module, batches, 0.01)
    trainer = meshwright.compile(module, batches[0], ZERO3_STRATEGY)
    assert trainer.evaluate(batches[0]) == pytest.approx(losses[0], rel=1e-5)
    trainer.gradients(batches[1])
    # 70 steps exceed the capacity of the device's metrics ring buffer.
    steps = [trainer.step(batch) for batch in batches]
    assert [step.loss for step in steps] == pytest.approx(losses, rel=1e-4)
    assert (steps[-1].number, trainer.steps, steps[-1].skipped) == (70, 70, False)
    torch.testing.assert_close(trainer.predict(batches[0]), reference_module(**batches[0]), rtol=1e-4, atol=1e-4)
    trainer.copy_to(module)
    torch.testing.assert_close(module.state_dict(), reference_module.state_dict(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(trainer.state_dict(), dict(module.state_dict()), rtol=0, atol=0)


def test_dropout_is_disabled_in_evaluation():
    module, (batch,) = RegressionModel(dropout=0.5), create_batches(1)
    trainer = meshwright.compile(module, batch)
    evaluation_loss = module.eval()(**batch)["loss"].item()
    assert trainer.evaluate(batch) == pytest.approx(evaluation_loss, rel=1e-5)
    assert trainer.step(batch).loss != pytest.approx(evaluation_loss, rel=1e-2)


def test_f16_gradients_are_unscaled():
    module, (batch,) = RegressionModel(), create_batches(1)
    module(**batch)["loss"].backward()
    trainer = meshwright.compile(module, batch, {"precision": "f16", "loss_scale": {"initial": 128}})
    expected = module.table.weight.grad
    assert (trainer.gradients(batch)["table.weight"] - expected).norm() < 2e-2 * expected.norm()


def test_invalid_arguments_do_not_change_trainer_state(tmp_path):
    module, (batch,) = RegressionModel(), create_batches(1)
    trainer = meshwright.compile(module, batch, ZERO3_STRATEGY)
    for invalid_batch, message in [
        ({"ids": batch["ids"]}, 'the batch has no "target"'),
        (batch | {"ids": batch["ids"][:3]}, r'the shapes "ids" \[3\], "target" \[4, 10\]: .*broadcast'),
        (batch | {"ids": batch["ids"].int()}, r"I32\[4\], but the model needs I64\[4\]"),
        (batch | {"target": batch["target"].double()}, '"target" must be float32'),
        (batch | {"ids": torch.tensor([0, 1, 2, 10])}, r"the index 10, outside \[0, 10\)"),
    ]:
        with pytest.raises(meshwright.InputError, match=message):
            trainer.step(invalid_batch)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(meshwright.InputError, match="checkpoint"):
        trainer.save(tmp_path)
    with pytest.raises(meshwright.InputError, match='no memory for "table.weight"|no memory for "head'):
        trainer.copy_to(RegressionModel().to("meta"))
    with ThreadPoolExecutor() as pool, pytest.raises(meshwright.InputError, match="the thread that created it"):
        pool.submit(trainer.step, batch).result()

    convertible_batch = {"ids": batch["ids"].numpy(), "target": batch["target"].T.contiguous().T}
    step = trainer.step(convertible_batch)
    assert (step.number, step.loss) == (1, pytest.approx(module(**batch)["loss"].item(), rel=1e-5))


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ({"frozen": ["head.bais"]}, {}, 'did you mean "head.bias"'),
        (ZERO3_STRATEGY, {"load": "missing.safetensors"}, "missing.safetensors"),
        (ZERO3_STRATEGY, {"device": "cuda"}, "torchrun --nproc-per-node 2"),
    ],
)
def test_compile_rejects_invalid_options(strategy, options, message):
    with pytest.raises(meshwright.InputError, match=message):
        meshwright.compile(RegressionModel(), create_batches(1)[0], strategy, **options)


class ModelWithUnusedState(RegressionModel):
    """Has entries in its `state_dict` that the loss does not use."""

    def __init__(self):
        super().__init__()
        self.pooler = torch.nn.Linear(8, 8)
        self.unused = self.pooler
        self.auxiliary = torch.nn.Linear(10, 2)
        self.register_buffer("flags", torch.tensor([3, 200], dtype=torch.uint8))

    def forward(self, ids, target):
        return super().forward(ids, target) | {"auxiliary": self.auxiliary(target)}


def zero_state_dict(module):
    for tensor in module.state_dict().values():
        tensor.zero_()
    return module


def test_unused_state_survives_state_dict_checkpoint_and_copy_to(tmp_path):
    module, (batch,) = ModelWithUnusedState(), create_batches(1)
    reference_module, _ = train_in_pytorch(module, [batch], 0.01)
    expected = dict(reference_module.state_dict())
    trainer = meshwright.compile(module, batch, ZERO3_STRATEGY)
    trainer.step(batch)
    torch.testing.assert_close(trainer.state_dict(), expected)
    torch.testing.assert_close(trainer.predict(batch), reference_module(**batch))
    trainer.save(tmp_path / "checkpoint")

    assert run_meshwright(tmp_path, "merge", "checkpoint", "-o", "merged.safetensors").returncode == 0
    merged = zero_state_dict(ModelWithUnusedState())
    merged.load_state_dict(safetensors.torch.load_file(tmp_path / "merged.safetensors"), strict=True)
    torch.testing.assert_close(dict(merged.state_dict()), expected)

    with torch.device("meta"):
        meta_module = ModelWithUnusedState()
    for target in (zero_state_dict(ModelWithUnusedState()), meta_module):
        resumed = meshwright.compile(target, batch, ADAMW_STRATEGY, load=tmp_path / "checkpoint")
        torch.testing.assert_close(resumed.predict(batch), reference_module(**batch))
        copy = zero_state_dict(ModelWithUnusedState())
        resumed.copy_to(copy)
        torch.testing.assert_close(dict(copy.state_dict()), expected)


def test_float64_buffer_survives_state_dict_and_copy_to():
    module, target, (batch,) = RegressionModel(), RegressionModel(), create_batches(1)
    module.register_buffer("precise", torch.tensor(0.1, dtype=torch.float64))
    target.register_buffer("precise", torch.tensor(0.0, dtype=torch.float64))
    trainer = meshwright.compile(module, batch)
    trainer.copy_to(target)
    assert trainer.state_dict()["precise"].item() == target.precise.item() == 0.1


def test_copy_to_rejects_ties_absent_from_compiled_module():
    tied, untied, (batch,) = RegressionModel(), RegressionModel(), create_batches(1)
    untied.head.weight = torch.nn.Parameter(torch.zeros(10, 8))
    with pytest.raises(meshwright.InputError, match='ties "table.weight" and "head.weight"'):
        meshwright.compile(untied, batch).copy_to(tied)
    meshwright.compile(tied, batch).copy_to(untied)
    assert torch.equal(untied.head.weight, tied.table.weight)


def test_meta_module_loads_weights_file_without_constants(tmp_path):
    class MetaModuleWithConstant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.empty(1, device="meta"))
            self.register_buffer("table", torch.linspace(1, 2, 256), persistent=False)

        def forward(self):
            return (self.w * self.table).mean()

    safetensors.torch.save_file({"w": torch.tensor([2.0])}, tmp_path / "model.safetensors")
    assert meshwright.compile(MetaModuleWithConstant(), {}, load=tmp_path).step({}).loss == pytest.approx(3)


def test_non_finite_step_is_not_applied():
    module, batches = RegressionModel(), create_batches(2)
    reference_module, losses = train_in_pytorch(module, batches, 0.01)
    trainer = meshwright.compile(module, batches[0], ZERO3_STRATEGY)
    trainer.step(batches[0])
    with pytest.raises(meshwright.NonFiniteError):
        trainer.step(batches[1] | {"target": torch.full((4, 10), torch.nan)})
    step = trainer.step(batches[1])
    assert (step.number, step.loss) == (2, pytest.approx(losses[1], rel=1e-5))
    torch.testing.assert_close(trainer.state_dict(), dict(reference_module.state_dict()))


def test_trainer_continues_after_failed_save(tmp_path):
    module, (batch,) = RegressionModel(), create_batches(1)
    trainer = meshwright.compile(module, batch, ADAMW_STRATEGY)
    trainer.step(batch)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (256, limits[1]))
    try:
        with pytest.raises(meshwright.SaveError):
            trainer.save(tmp_path / "first")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    trainer.save(tmp_path / "second")
    resumed = meshwright.compile(module, batch, ADAMW_STRATEGY, load=tmp_path / "second")
    assert resumed.steps == 1
    assert resumed.step(batch).loss == trainer.step(batch).loss


def test_replacing_another_checkpoint_requires_overwrite(tmp_path):
    module, (batch,) = RegressionModel(), create_batches(1)

    def compile_trainer(**options):
        return meshwright.compile(module, batch, ADAMW_STRATEGY, **options)

    trainer = compile_trainer()
    for _ in range(2):
        trainer.step(batch)
        trainer.save(tmp_path)
    trainer = compile_trainer()
    with pytest.raises(meshwright.InputError, match="overwrite"):
        trainer.save(tmp_path)
    assert compile_trainer(load=tmp_path).steps == 2
    trainer.step(batch)
    trainer.save(tmp_path, overwrite=True)
    del trainer
    assert compile_trainer(load=tmp_path).steps == 1


@pytest.mark.gpu
def test_torchrun_without_a_mesh_plans_for_its_ranks(device, tmp_path):
    messages = run_two_ranks(torchrun_planned_worker.__file__, tmp_path, device)
    assert messages.count("meshwright: planned the strategy {") == 2
    model, optimizer, batches = torchrun_planned_worker.create_training_objects()
    expected = [*train_eagerly(model, batches, [optimizer]), model(**batches[0]).loss.item()]
    for rank in range(2):
        losses, error_message, is_saved = torch.load(tmp_path / f"{rank}.pt")
        assert losses == pytest.approx(expected, rel=2e-5)
        assert "every process must" in error_message.lower()
        assert is_saved
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "model/model.safetensors"), dict(model.state_dict())
    )

    model, optimizer, batches = torchrun_planned_worker.create_local_training_objects()
    expected = train_eagerly(model, [global_batch for _, global_batch in batches], [optimizer])
    loss = model(**batches[0][1]).loss
    expected_gradients = compute_gradients(model, loss)
    for rank in range(2):
        losses, logits, gradients = torch.load(tmp_path / f"local-{rank}.pt")
        assert losses == pytest.approx([*expected, loss.item()], rel=2e-5)
        torch.testing.assert_close(logits, model(**batches[1][0][rank]).logits, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-5)


def test_torchrun_ranks_agree_and_checkpoint_resumes_on_one_rank(tmp_path):
    run_two_ranks(WORKER_SCRIPT, tmp_path)

    batches = create_batches(5)
    reference_module, _ = train_in_pytorch(RegressionModel(), batches[:3], 0.01)
    _, expected = train_in_pytorch(RegressionModel(), batches, 0.01)
    for rank in range(2):
        losses, weights, (different_batches, invalid_batch) = torch.load(tmp_path / f"{rank}.pt")
        assert "local_batch" in different_batches
        assert 'the batch has "mask"' in invalid_batch
        assert losses == pytest.approx(expected[:4], rel=1e-5)
        torch.testing.assert_close(weights, dict(reference_module.state_dict()))
        losses, prediction, (invalid_part, different_shapes), input_shapes = torch.load(tmp_path / f"split-{rank}.pt")
        assert losses == pytest.approx(expected[:3], rel=1e-5)
        torch.testing.assert_close(prediction, reference_module(**batches[0])["prediction"].split([3, 1])[rank])
        assert '"target" cannot be converted' in invalid_part
        assert '"target" has the shape [3, 10] on rank 0, but [1, 9] on rank 1' in different_shapes
        assert input_shapes == [[2]]

    with torch.device("meta"):
        module = RegressionModel()
    trainer = meshwright.compile(module, batches[0], ADAMW_STRATEGY, load=tmp_path / "checkpoint")
    steps = [trainer.step(batch) for batch in batches[3:]]
    assert [step.number for step in steps] == [4, 5]
    assert [step.loss for step in steps] == pytest.approx(expected[3:], rel=1e-5)
