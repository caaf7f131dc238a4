"""Replicas of a weight stay bitwise equal, regardless of the order of additions on a GPU."""

import pytest
import torch
from driver import EXAMPLES, configure_zero, load_strategy


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 2])
def test_embedding_replicas_stay_bitwise_equal(driver, stage):
    """On a GPU, the embedding gradient uses atomic adds. With only three distinct tokens, they collide often."""
    strategy = load_strategy("gpt2/dp_tp.json") | configure_zero(stage)
    strategy["meshes"]["world"]["shape"] = [2, 2]
    strategy["place"] = [rule for rule in strategy["place"] if "tokens" not in rule["match"]]
    tokens = torch.randint(3, (64, 12))
    # `verify` fails if a replica of a weight, optimizer state or gradient differs from the first replica.
    driver.verify_plan(
        EXAMPLES / "gpt2/tiny.mlir", strategy, 50 if stage == 0 else 5, data={"ids": tokens, "target": tokens}
    )
