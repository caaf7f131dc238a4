"""Tests meshes, placements, and the import of `shard_tensor` and `reshard`."""

import copy
import io
import re

import meshwright
import meshwright.distributed as dist
import pytest
import torch
from meshwright.importer import import_model

MESH = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear = torch.nn.Linear(4, 6)
        self.function = function

    def forward(self, x):
        return self.function(self.linear, x).square().mean()


def list_annotations(module, x):
    text = import_model(module, (x,)).training.text
    return re.findall(r"dist\.((?:re)?shard) %([a-z_]+)\S* (?:on|to) @(\w+) (\[.*?\])", text)


def assert_gradients_match_eager(module, x):
    gradients = meshwright.compile(module, (x,)).gradients((x,))
    module(x).backward()
    torch.testing.assert_close(gradients, {name: weight.grad for name, weight in module.named_parameters()})


def test_mesh_indexing_selects_ranks_and_axes():
    assert (MESH.shape, MESH.ndim, MESH.process_ids, MESH.get_dim_size("y")) == ([2, 2], 2, [0, 1, 2, 3], 2)
    assert MESH[1] == dist.ProcessMesh([2, 3], ["y"])
    assert MESH[:, 1] == MESH.get_mesh_with_dim("y", 1) == dist.ProcessMesh([1, 3], ["x"])
    assert MESH[1][0] == dist.ProcessMesh([2], ["y"])
    assert list(MESH) == [MESH[0], MESH[1]]
    assert dist.ProcessMesh([[0, 1]]).dim_names == ["d0", "d1"]
    meshes = [MESH, MESH[0], MESH[1], MESH[:, 0], MESH[:, 1], MESH[::-1], dist.ProcessMesh([0, 1], ["x"])]
    assert len({mesh.name for mesh in meshes}) == len(meshes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 0],), "distinct non-negative"),
        (([-1],), "distinct non-negative"),
        (([[0], [1, 2]],), "rectangular"),
        (([0.5],), "integers"),
        (([],), "non-empty"),
        (([0, 1], ["x", "y"]), "1 distinct names"),
        (([[0, 1]], ["x", "x"]), "2 distinct names"),
        (([0, 1], ['x"']), "identifier"),
    ],
)
def test_invalid_mesh_is_rejected(arguments, message):
    with pytest.raises(meshwright.InputError, match=message):
        dist.ProcessMesh(*arguments)


@pytest.mark.parametrize(
    ("mesh", "placements", "message"),
    [
        (MESH, [dist.Shard(2)], r"out of range for a tensor of shape \[4, 4\]"),
        (MESH, [dist.Replicate()] * 3, "has 3 entries"),
        (MESH, ["x"], "per dimension of the tensor"),
        (MESH, ["x", dist.Shard(0)], "per mesh axis"),
        (MESH, ["x", "x"], "at most once"),
        (MESH, ["z", None], "'z' is not an axis"),
        (MESH, [("y", "x"), None], "expected the order"),
        (MESH, dist.Shard(0), "expected a list"),
        (None, [], "set_mesh"),
    ],
)
def test_invalid_placements_are_rejected(mesh, placements, message):
    with pytest.raises(meshwright.InputError, match=message):
        dist.shard_tensor(torch.ones(4, 4), mesh, placements)


def test_annotations_are_imported_and_preserve_gradients():
    def compute(linear, x):
        hidden = dist.shard_tensor(linear(x), MESH, ["x", "y"])
        return dist.reshard(hidden.tanh(), MESH[1], [dist.Partial()])

    module = FunctionModule(compute)
    module.linear.weight = dist.shard_tensor(module.linear.weight, MESH, [dist.Replicate(), dist.Shard(-2)])
    x = dist.shard_tensor(torch.randn(8, 4), MESH, [dist.Shard(0)])
    assert list_annotations(module, x) == [
        ("shard", "x", "x2_y2", "[shard(0), replicate]"),
        ("shard", "linear_weight", "x2_y2", "[replicate, shard(0)]"),
        ("shard", "linear", "x2_y2", "[shard(0), shard(1)]"),
        ("reshard", "tanh", "y2_from_2", "[partial(sum)]"),
    ]
    assert_gradients_match_eager(module, x)


def test_discarded_result_of_shard_tensor_annotates_the_argument():
    def compute(linear, x):
        hidden = linear(x)
        dist.shard_tensor(x, MESH, [("x", "y"), None])
        with torch.no_grad():
            scale = dist.reshard(hidden.sigmoid(), MESH, [])
        return hidden * scale

    annotations = list_annotations(FunctionModule(compute), torch.randn(8, 4))
    assert [(op, placements) for op, _, _, placements in annotations] == [
        ("shard", "[shard(0), shard(0)]"),
        ("reshard", "[replicate, replicate]"),
    ]


def test_annotated_tensor_aliases_its_argument_as_in_eager_mode():
    def compute(linear, x):
        hidden = linear(x)
        moved = dist.reshard(hidden, MESH, [dist.Shard(1)])
        moved.mul_(3)
        return hidden + moved

    module, x = FunctionModule(compute), torch.randn(8, 4)
    assert [op for op, *_ in list_annotations(module, x)] == ["reshard"]
    assert_gradients_match_eager(module, x)


def test_eager_call_is_an_identity_that_does_not_annotate_inputs():
    x = torch.randn(8, 4)
    assert FunctionModule(lambda linear, x: dist.shard_tensor(x, MESH, ["x", None]))(x) == x.square().mean()
    assert list_annotations(FunctionModule(lambda linear, x: linear(x)), x) == []
    assert dist.reshard(x, MESH, []) is x


def test_parameter_annotation_survives_deepcopy_and_serialization():
    module = FunctionModule(lambda linear, x: linear(x))
    dist.shard_tensor(module.linear.weight, MESH, ["y", None])
    module = copy.deepcopy(copy.deepcopy(module))
    file = io.BytesIO()
    torch.save(module.linear.weight, file)
    module.linear.weight = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list_annotations(module, torch.randn(8, 4)) == [("shard", "linear_weight", "x2_y2", "[replicate, shard(0)]")]


def test_default_mesh_applies_to_each_import():
    module = FunctionModule(lambda linear, x: linear(dist.shard_tensor(x, None, [dist.Shard(0)])))
    try:
        for mesh in (MESH[0], dist.ProcessMesh([0, 1], name="world")):
            dist.set_mesh(mesh)
            assert dist.get_mesh() is mesh
            assert list_annotations(module, torch.ones(8, 4)) == [("shard", "x", mesh.name, "[shard(0)]")]
    finally:
        dist.set_mesh(None)


def test_different_meshes_with_one_name_are_rejected():
    first, second = (dist.ProcessMesh([rank], name="stage") for rank in (0, 1))
    module = FunctionModule(lambda linear, x: dist.reshard(linear(dist.shard_tensor(x, first, [])), second, []))
    with pytest.raises(meshwright.ExportError, match='both named "stage"'):
        import_model(module, (torch.ones(8, 4),))
