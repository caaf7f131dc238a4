"""Builds a test model op by op. The model prints as MLIR, and runs in PyTorch as the reference."""

import json
from dataclasses import dataclass

import torch
from oracle import OPS, SWIGLU_REGION, upcast_to_f64

MLIR_ELEMENT_TYPES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "i1",
}
REPLICATE, PARTIAL_SUM = "replicate", "partial(sum)"


def shard_dim(dim):
    return f"shard({dim})"


def create_floats(*values):
    return torch.tensor(values, dtype=torch.float32)


@dataclass(eq=False)
class Value:
    """An SSA value. `example` is a tensor with its shape and element type."""

    name: str
    example: torch.Tensor

    @property
    def type(self):
        sizes = "".join(f"{size}x" for size in self.example.shape)
        return f"tensor<{sizes}{MLIR_ELEMENT_TYPES[self.example.dtype]}>"


def format_names(values):
    return ", ".join(value.name for value in values)


def format_types(values):
    return ", ".join(value.type for value in values)


def format_literal(value):
    return f"{value:.17e}" if isinstance(value, float) else json.dumps(value)


class Model:
    """A model builder with one method per op: `model.relu(x)` appends an `nn.relu`.

    Keyword arguments are the op's attributes, except `shape` and `dtype`, which set the result type.
    `Model(dp=2)` declares the mesh @world.
    """

    def __init__(self, ranks=None, **axes):
        self.meshes, self.lines, self.tape, self.values = [], [], [], []
        self.data, self.weights, self.outputs, self.sources = {}, {}, {}, {}
        self.loss = None
        if axes:
            self.mesh("world", ranks, **axes)

    def mesh(self, name, ranks=None, **axes):
        sizes = ", ".join(f'"{axis}" = {size}' for axis, size in axes.items())
        self.meshes.append(f"dist.mesh @{name} [{sizes}]" + (f" ranks {ranks}" if ranks else ""))

    def create_value(self, example):
        self.values.append(Value(f"%{len(self.values)}", example))
        return self.values[-1]

    def input(self, tensor, *placements, name=None, on="world"):
        name = name or f"input{len(self.data)}"
        self.data[name] = tensor
        self.sources[name] = x = self.create_value(tensor)
        return self.shard(x, *placements, on=on) if placements else x

    def parameter(self, name, tensor, *placements, on="world", init="normal(0.0, 0.5)"):
        self.weights[name] = tensor
        self.sources[name] = w = self.create_value(tensor)
        self.lines.append(f'{w.name} = nn.parameter "{name}" {init} : {w.type}')
        return self.shard(w, *placements, on=on) if placements else w

    def add_annotation(self, op, x, mesh_clause, placements):
        y = self.create_value(x.example)
        self.tape.append(([y], lambda tensor: [tensor], [x]))
        self.lines.append(f"{y.name} = {op} {x.name} {mesh_clause} [{', '.join(placements)}] : {x.type}")
        return y

    def shard(self, x, *placements, on="world"):
        return self.add_annotation("dist.shard", x, f"on @{on}", placements)

    def reshard(self, x, *placements, to="world"):
        return self.add_annotation("dist.reshard", x, f"to @{to}", placements)

    def add_op(self, name, *operands, **attributes):
        def compute_results(*tensors):
            result = OPS[name](*tensors, **attributes)
            return result if isinstance(result, tuple) else [result]

        results = [self.create_value(y) for y in compute_results(*(x.example for x in operands))]
        self.tape.append((results, compute_results, operands))
        printed_attributes = {key: value for key, value in attributes.items() if key not in ("shape", "dtype")}
        attribute_text = ", ".join(f"{key} = {format_literal(value)}" for key, value in printed_attributes.items())
        text = (
            f"{format_names(operands)} {{{attribute_text}}} : ({format_types(operands)}) -> ({format_types(results)})"
        )
        if name == "experts":
            text += SWIGLU_REGION
        if name == "constant":
            text = f"{format_literal(float(attributes['value']))} : {format_types(results)}"
        self.lines.append(f"{format_names(results)} = nn.{name} {text}")
        return results if name == "split" else results[0]

    def __getattr__(self, name):
        if name not in OPS:
            raise AttributeError(name)
        return lambda *operands, **attributes: self.add_op(name, *operands, **attributes)

    def add_loss_term(self, term):
        """Adds the scalar `term` to the loss."""
        self.loss = self.add(self.loss, term) if self.loss else term

    def add_output(self, name, y):
        """Adds `y` as the output `name`, and to the loss with random weights, so that its gradients are distinct."""
        self.outputs[name] = y
        if y.example.is_floating_point():
            f32_output = y if y.example.dtype == torch.float32 else self.cast(y, dtype=torch.float32)
            self.add_loss_term(self.sum(self.multiply(f32_output, self.input(torch.rand(y.example.shape)))))

    def __str__(self):
        def format_named_type(prefix, name, value):
            return f'{prefix}{value.type} {{nn.name = "{name}"}}'

        inputs = [format_named_type(f"{self.sources[name].name}: ", name, self.sources[name]) for name in self.data]
        results = ["tensor<f32>", *(format_named_type("", name, y) for name, y in self.outputs.items())]
        returned = [self.loss, *self.outputs.values()]
        header = f"func.func @model({', '.join(inputs)}) -> ({', '.join(results)}) {{"
        footer = f"return {format_names(returned)} : {format_types(returned)}\n}}\n"
        return "\n".join([*self.meshes, header, *self.lines, footer])

    def run_reference(self, weights, batch):
        """Returns the loss and the outputs by name, computed by PyTorch in f64."""
        tensors_by_value = {self.sources[name]: upcast_to_f64(tensor) for name, tensor in (weights | batch).items()}
        for results, compute_results, operands in self.tape:
            tensors = compute_results(*(tensors_by_value[x] for x in operands))
            tensors_by_value.update(zip(results, map(upcast_to_f64, tensors), strict=True))
        return tensors_by_value[self.loss], {name: tensors_by_value[y] for name, y in self.outputs.items()}

    def compute_reference_loss(self, weights, batch):
        return self.run_reference(weights, batch)[0]
