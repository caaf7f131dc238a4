"""Tests the files that `export` writes and the modules that it rejects."""

import inspect
import os
import re
import resource

import meshwright
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from oracle import FunctionModule, assert_same_gradients
from tiny_models import create_batch_for_model, create_tiny_model
from torch import nn


def export_text(module, inputs, directory):
    meshwright.export(module, inputs, directory)
    return (directory / "model.mlir").read_text()


def find_line_number(function, fragment):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if fragment in line)


def test_gpt2_export_preserves_names_and_high_level_ops(tmp_path):
    module = create_tiny_model("gpt2").train()
    text = export_text(module, create_batch_for_model("gpt2"), tmp_path)
    assert text.count("func.func @GPT2Block") == 1
    assert 'nn.call "h.1" @GPT2Block' in text
    assert re.search(r'nn.attention %[\w.]+, %[\w.]+, %[\w.]+ \{causal = true, p = 0.1\}.*"modeling_gpt2.py":\d+', text)
    for op in ("linear", "layer_norm", "gelu", "dropout", "cross_entropy"):
        assert f"nn.{op} " in text
    assert text.count("lm_head.weight") == 1
    assert 'nn.aliases = {"lm_head.weight" = "transformer.wte.weight"}' in text
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "weights.safetensors"), dict(module.state_dict()))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_meta_and_cpu_modules_export_identical_text(name, tmp_path):
    cpu_text = export_text(create_tiny_model(name), create_batch_for_model(name), tmp_path / "real")
    with torch.device("meta"):
        module = create_tiny_model(name)
    assert export_text(module, create_batch_for_model(name), tmp_path) == cpu_text
    assert not (tmp_path / "weights.safetensors").exists()
    assert "xi1>" not in cpu_text


def test_meta_llama_larger_than_memory_exports(tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 2**20, "num_attention_heads": 128, "num_key_value_heads": 8}
    with torch.device("meta"):
        module, ids = create_tiny_model("llama", **sizes), torch.zeros(4096, 2048, dtype=torch.long)
    text = export_text(module, {"input_ids": ids, "labels": ids}, tmp_path)
    assert "nn.rms_norm" in text
    assert text.count("{base = 10000.0}") == 2
    assert "{causal = true} : (tensor<4096x128x2048x128xf32>, tensor<4096x8x2048x128xf32>," in text


class BufferedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.first.bias.requires_grad_(False)
        self.register_buffer("mean", torch.randn(4))
        self.register_buffer("scale", torch.randn(4), persistent=False)

    def forward(self, x, power):
        return self.second(self.first(self.second((x - self.mean) * self.scale))).pow(power).mean()


def test_frozen_parameters_and_buffers_export_as_frozen(tmp_path):
    module, inputs = BufferedMlp(), {"x": torch.randn(3, 4), "power": 4}
    text = export_text(module, inputs, tmp_path)
    assert re.findall(r'nn.parameter "([\w.]+)" [^:]+ frozen', text) == ["mean", "first.bias"]
    assert f'loc("first"("test_export.py":{find_line_number(BufferedMlp, "self.first(")}:1))' in text
    assert safetensors.torch.load_file(tmp_path / "weights.safetensors").keys() == module.state_dict().keys()
    assert_same_gradients(module, inputs)


def test_rejects_meta_buffer_without_initializer(tmp_path):
    with torch.device("meta"):
        module = BufferedMlp()
    with pytest.raises(meshwright.ExportError, match='"scale" has no values'):
        meshwright.export(module, {"x": torch.randn(3, 4), "power": 4}, tmp_path)


def test_one_error_lists_every_unsupported_op(tmp_path):
    def forward(a, b):
        a.cummax(0)
        products = a.cumprod(0)
        convolved = F.conv2d(products[None], b[None], padding=1)
        return convolved.sum() + torch.lgamma(b).sum() + a[b > 0].sum()

    with pytest.raises(meshwright.ExportError) as exception_info:
        meshwright.export(FunctionModule(forward), {}, tmp_path / "out")
    reported_ops = re.findall(r"test_export.py:(\d+): (\w+)", str(exception_info.value))
    expected = {"cumprod": ".cumprod", "conv2d": "conv2d", "lgamma": "lgamma", "index": "a[b"}
    assert reported_ops == [(str(find_line_number(forward, fragment)), op) for op, fragment in expected.items()]
    assert not (tmp_path / "out").exists()


class BatchNormModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.norm.register_buffer("running_mean", torch.zeros(4), persistent=False)

    def forward(self, x):
        return self.norm(x).square().mean()


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def clamp_without_grad(a, b):
    product = a * b
    with torch.no_grad():
        product.clamp_(0, 1)
    return product


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (BatchNormModule(), {"x": torch.ones(3, 4)}, 'changing "norm.running_mean" in forward'),
        (nn.Linear(4, 4), {"input": torch.ones(3, 4)}, "must return its loss"),
        (nn.Linear(4, 1).double(), {"input": torch.ones(4)}, "must be float32, bfloat16 or float16"),
        (FunctionModule(lambda a, b: a.double()), {}, "torch.float64 are not supported"),
        (FunctionModule(lambda a, b: GradientReversal.apply(a)), {}, r"test_export.py:\d+: a torch.autograd.Function"),
        (FunctionModule(clamp_without_grad), {}, r"test_export.py:\d+: changing a tensor that has a gradient"),
        (FunctionModule(lambda a, b: a if b.sum() > 0 else b), {}, r"test_export.py:\d+: a branch on a tensor's"),
    ],
)
def test_rejects_unsupported_module(module, inputs, message, tmp_path):
    with pytest.raises(meshwright.ExportError, match=message):
        meshwright.export(module, inputs, tmp_path)


class LargeConstantModule(nn.Module):
    def __init__(self, end=2):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4096))
        self.register_buffer("table", torch.linspace(1, end, 256, device="cpu"), persistent=False)

    def forward(self):
        return self.scale.sum() * self.table.mean(0, keepdim=True) + (self.table * self.scale[:256]).sum()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_meta_export_preserves_existing_weights_file(tmp_path):
    meshwright.export(LargeConstantModule(), {}, tmp_path)
    files = read_files(tmp_path)
    with torch.device("meta"):
        same_module, different_module = LargeConstantModule(), LargeConstantModule(end=3)
    meshwright.export(same_module, {}, tmp_path)
    assert read_files(tmp_path) == files
    with pytest.raises(meshwright.ExportError, match='other values for the constant "table"'):
        meshwright.export(different_module, {}, tmp_path)
    assert read_files(tmp_path) == files


def test_failed_write_changes_no_file(tmp_path):
    meshwright.export(FunctionModule(torch.mul), {}, tmp_path)
    files, limits = read_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises((OSError, safetensors.SafetensorError), match="File too large"):
            meshwright.export(LargeConstantModule(), {}, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(tmp_path) == files


def test_replacing_files_preserves_permissions_and_symlink_targets(tmp_path):
    directory, target = tmp_path / "out", tmp_path / "pretrained.safetensors"
    previous_umask = os.umask(0o022)
    try:
        meshwright.export(LargeConstantModule(), {}, directory)
    finally:
        os.umask(previous_umask)
    model, weights = directory / "model.mlir", directory / "weights.safetensors"
    assert [path.stat().st_mode & 0o777 for path in (model, weights)] == [0o644, 0o644]
    model.chmod(0o600)
    weights.chmod(0o640)
    weights.symlink_to(weights.rename(target))
    content = target.read_bytes()
    meshwright.export(LargeConstantModule(), {}, directory)
    assert [path.stat().st_mode & 0o777 for path in (model, weights)] == [0o600, 0o640]
    assert target.read_bytes() == content != weights.read_bytes()
