"""Tests the examples two_stage and dp_sp_blocks, and data parallelism on zero_mlp."""

import shutil

import pytest
import references
import torch
from builder import shard_dim
from driver import EXAMPLES, assert_close, load_strategy, read_without_dropout, split_batches
from oracle import train_reference

TWO_STAGE = EXAMPLES / "two_stage/model.mlir"
BLOCKS = EXAMPLES / "dp_sp_blocks/model.mlir"
ZERO_MLP = EXAMPLES / "zero_mlp/model.mlir"

gpu, slow = pytest.mark.gpu, pytest.mark.slow
needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="mpirun is not installed")
parametrize_launchers = pytest.mark.parametrize(
    "mpi", [pytest.param(False, marks=gpu, id="no-launcher"), pytest.param(True, marks=needs_mpi, id="mpi")]
)


def shrink_blocks_model(model_text):
    return model_text.replace("4096", "96").replace("1024", "24").replace("512", "10")


@parametrize_launchers
def test_two_stage_verifies(driver, mpi):
    output = driver.verify_plan(TWO_STAGE, load_strategy("two_stage/strategy.json"), steps=1, mpi_ranks=2 * mpi)
    assert "on 2 " in output


@parametrize_launchers
def test_zero_mlp_verifies(driver, mpi):
    assert "on 4 " in driver.verify_plan(ZERO_MLP, load_strategy("zero_mlp/dp.json"), mpi_ranks=4 * mpi)


@slow
@parametrize_launchers
@pytest.mark.parametrize("strategy", ["strategy", "averaged"])
def test_blocks_verify(driver, strategy, mpi):
    assert "on 8 " in driver.verify_plan(BLOCKS, load_strategy(f"dp_sp_blocks/{strategy}.json"), mpi_ranks=8 * mpi)


@pytest.mark.parametrize(("strategy", "mpi"), [("averaged", 0), pytest.param("strategy", 8, marks=needs_mpi)])
def test_small_blocks_verify(driver, strategy, mpi):
    assert "on 8 " in driver.verify_plan(
        shrink_blocks_model(BLOCKS.read_text()), load_strategy(f"dp_sp_blocks/{strategy}.json"), mpi_ranks=mpi
    )


def test_two_stage_on_meshes_of_two_ranks(driver):
    model = TWO_STAGE.read_text().replace("= 1] ranks [1]", "= 2] ranks [2, 3]")
    model = model.replace("= 1] ranks [0]", "= 2] ranks [0, 1]")
    placement_rules = [
        {"match": f"stage{stage}.{layer}.weight", "mesh": mesh, "placements": [shard_dim(dim)]}
        for stage, mesh in enumerate(["first", "second"])
        for dim, layer in enumerate(["in", "out"])
    ]
    strategy = load_strategy("two_stage/strategy.json") | {"place": placement_rules}
    assert "on 4 " in driver.verify_plan(model, strategy, steps=1)


def test_gradient_averaging_divides_by_group_size(driver):
    model, data = shrink_blocks_model(BLOCKS.read_text()), {"input": torch.randn(4, 10, 24)}
    unaveraged = driver.compute_gradients(model, data=data)
    averaged = driver.compute_gradients(model, load_strategy("dp_sp_blocks/averaged.json"), data=data)
    group_sizes = {"block0": 2, "block1": 4, "block2": 8}
    expected = {
        name: gradient / group_sizes[name[:6]] for name, gradient in unaveraged.items() if name[:6] in group_sizes
    }
    assert len(expected) == 18
    assert_close(averaged, expected)


def check_losses(driver, model, compute_reference_loss, strategy, data, steps):
    """Compares losses and gradient norms with PyTorch. Errors accumulate, so `rtol` is ten times that of one step."""
    weights = driver.get_initial_weights(model)
    run = driver.run_training(model, strategy, steps, data=data, load=weights)
    losses, norms, _ = train_reference(compute_reference_loss, weights, strategy, split_batches(data, steps))
    assert_close(run, {"loss": losses, "grad_norm": norms}, rtol=1e-4, atol=0)
    return losses


@gpu
def test_two_stage_training_matches_pytorch(driver):
    data = {"image": torch.rand(4, 16).repeat(60, 1), "label": torch.rand(4, 8).repeat(60, 1)}
    strategy = load_strategy("two_stage/train.json")
    losses = check_losses(driver, TWO_STAGE, references.compute_two_stage_loss, strategy, data, 60)
    assert losses[-1] < losses[0] / 1000


@pytest.mark.parametrize("size", ["small", pytest.param("full", marks=slow)])
def test_blocks_training_matches_pytorch(driver, size):
    model, steps, shape = read_without_dropout(BLOCKS), 3, (512, 1024)
    if size == "small":
        model, steps, shape = shrink_blocks_model(model), 20, (10, 24)
    data = {"input": torch.randn(4 * steps, *shape)}
    strategy = load_strategy("dp_sp_blocks/strategy.json")
    check_losses(driver, model, references.compute_dp_sp_blocks_loss, strategy, data, steps)


@pytest.mark.parametrize("width", [100, pytest.param(1000, marks=[gpu, slow])])
def test_zero_mlp_training_matches_pytorch(driver, width):
    model, x = ZERO_MLP.read_text().replace("1000", str(width)), torch.randn(400 * 40, width)
    data = {"x": x, "label": x[:, :10].argmax(1)}
    losses = check_losses(driver, model, references.compute_zero_mlp_loss, load_strategy("zero_mlp/dp.json"), data, 40)
    assert losses[-1] < losses[0]


def test_compiled_program_runs_without_source(driver):
    source, program = driver.write_file(TWO_STAGE.read_text(), ".mlir"), driver.create_path(".mw")
    strategy = load_strategy("two_stage/train.json")
    expected = driver.run_training(source, strategy, steps=3).steps
    driver.run_command("compile", source, strategy, "-o", program)
    source.unlink()
    assert driver.run_training(program, steps=3).steps == expected
