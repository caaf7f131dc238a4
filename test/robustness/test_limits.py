"""Input that exceeds a limit is rejected quickly, and input just within the limit is accepted."""

import json
import re

import pytest
from jobs import EXAMPLES

DEMO_MODEL = (EXAMPLES / "demo/model.mlir").read_text()
TWO_RANK_MESH = {"meshes": {"world": {"axes": ["dp"], "shape": [2]}}}
REPEAT_COUNT = 200_000
#: Much more CPU time than any case needs, but less than an algorithm that is quadratic in REPEAT_COUNT would take.
CPU_TIME_LIMIT = ("prlimit", "--cpu=30")


def run_explain(workspace, model=DEMO_MODEL, strategy=None, expected_status=0):
    (workspace.directory / "model.mlir").write_bytes(model.encode("latin-1"))
    (workspace.directory / "strategy.json").write_text(json.dumps(strategy or {}))
    arguments = ["explain", "model.mlir", "--strategy", "strategy.json", "--json"]
    return workspace.run_command(*arguments, expected_status=expected_status, command_prefix=CPU_TIME_LIMIT)


def create_nested_locations(depth):
    aliases = "".join(f'#at{i + 1} = loc("scope"(#at{i}))\n' for i in range(depth))
    return f'#at0 = loc("model.py":1:1)\n{aliases}{DEMO_MODEL.rstrip()} loc(#at{depth})'


def create_nested_calls(depth):
    """Returns a model with a chain of `depth` calls. It enters the chain at the middle first, to test cached depths."""
    text = "!t = tensor<f32>\nfunc.func @f1(%x: !t) -> !t { return %x : !t }\n"
    for i in range(1, depth):
        text += f'func.func @f{i + 1}(%x: !t) -> !t {{ %y = nn.call "f" @f{i}(%x) : (!t) -> !t return %y : !t }}\n'
    return f"""{text}func.func @model() -> !t {{
      %w = nn.parameter "w" ones : !t
      %x = nn.call "a" @f{depth // 2}(%w) : (!t) -> !t
      %y = nn.call "b" @f{depth}(%x) : (!t) -> !t
      return %y : !t }}"""


def create_reshape_model(tensor_type):
    return f"""#mesh = #dist.mesh<@world ["dp" = 2]>
    func.func @unused(%x: {tensor_type}) {{
      %y = nn.reshape %x : ({tensor_type}) -> tensor<16xf32>
      return
    }}{DEMO_MODEL}"""


INVALID_MODELS = {
    "arrows": ("!a = " + "(() -> " * REPEAT_COUNT, "nest past the limit of 256"),
    "brackets in strings": ("#a = " + '[")",' * REPEAT_COUNT, "nest past the limit of 256"),
    "slashes in a string": ('#a = ["//",' + "[" * REPEAT_COUNT, "nest past the limit of 256"),
    "comment terminated by a carriage return": ("//\r#a = " + "[" * REPEAT_COUNT, "nest past the limit of 256"),
    "aliases": (create_nested_locations(1000), "nest past the limit of 256"),
    "signs": ("#a = affine_map<(d) -> (" + "-" * REPEAT_COUNT + "d)>", "affine_map is not supported in a model"),
    "bytecode": ("ML\xefR\0", "bytecode"),
    "calls": (create_nested_calls(65), "nest past the limit of 64"),
    "element count overflow": (create_reshape_model(f"tensor<{2**62 + 4}x4xf32>"), "exceeds the limit of 2^44"),
    "a layout": (create_reshape_model("tensor<4xf32, #dist.layout<#mesh, [4, 4]>>"), "have no layouts"),
}
INVALID_STRATEGIES = {
    "keys": ({f"k{i}": 0 for i in range(REPEAT_COUNT)}, "exceeds the limit of 4096 keys"),
    "rules": ({"place": [{}] * REPEAT_COUNT}, 'place[0] needs the key "match"'),
    "a type after a placement": (
        TWO_RANK_MESH | {"place": [{"match": "pair", "placements": ["replicate> : " + "tuple<" * REPEAT_COUNT]}]},
        "has the placement",
    ),
}


@pytest.mark.parametrize("case", INVALID_MODELS)
def test_rejects_model_that_exceeds_limit(workspace, case):
    model, expected_message = INVALID_MODELS[case]
    (message,) = run_explain(workspace, model, expected_status=2).stderr.splitlines()
    assert message.startswith("model.mlir:") and expected_message in message


@pytest.mark.parametrize("case", INVALID_STRATEGIES)
def test_rejects_strategy_that_exceeds_limit(workspace, case):
    strategy, expected_message = INVALID_STRATEGIES[case]
    (message,) = run_explain(workspace, strategy=strategy, expected_status=2).stderr.splitlines()
    assert message.startswith("strategy.json: error:") and expected_message in message


def test_accepts_models_within_limits(workspace):
    brackets_in_a_name = DEMO_MODEL.replace('"pair"', '"' + "(" * 1000 + '"')
    for model in (create_nested_locations(100), create_nested_calls(64), brackets_in_a_name):
        assert json.loads(run_explain(workspace, model).stdout)["ranks"] == 1


def test_pipeline_axis_may_be_named_micro_batch(workspace):
    strategy = {"micro_batches": 2, "pipeline": {"stages": 2, "axis": "micro_batch"}}
    assert json.loads(run_explain(workspace, strategy=strategy).stdout)["ranks"] == 2


def test_launch_limit_error_gives_launch_count(workspace):
    model = (EXAMPLES / "gpt2/tiny.mlir").read_text().replace("<8x", "<65536x").replace("4 times", "48 times")
    (message,) = run_explain(workspace, model, {"micro_batches": 65536}, expected_status=2).stderr.splitlines()
    pattern = r"model.mlir: error: the plan has (\d+) launches on one rank, which exceeds the limit of 2\^26 "
    assert int(re.match(pattern, message)[1]) > 2**26
    assert "micro_batches" in message


def test_rejects_outputs_that_exceed_file_size_limit(workspace):
    arguments = ["evaluate", EXAMPLES / "demo/model.mlir", "--steps", 10**15, "-o", "out.safetensors"]
    assert (
        "would exceed 2^48 bytes"
        in workspace.run_command(*arguments, expected_status=2, command_prefix=CPU_TIME_LIMIT).stderr
    )


def test_rejects_out_of_range_memory_size(workspace):
    (workspace.directory / "cluster.json").write_text('{"group_gib": 1e9}')
    for flags, expected_message in [
        (["--memory", 1e15], "--memory is in GiB"),
        (["--cluster", "cluster.json"], "group_gib must"),
    ]:
        assert (
            expected_message
            in workspace.run_command("explain", EXAMPLES / "demo/model.mlir", *flags, expected_status=2).stderr
        )
