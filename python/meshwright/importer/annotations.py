"""Carries the placements of `meshwright.distributed` through torch.export.

Outside `forward`, an annotation is stored on the parameter or input tensor. Inside a traced `forward`, it is a call of
the op `meshwright::annotate`, which has no result, on a view of the tensor. Unlike a custom op that returns a copy,
the view keeps the aliasing and the gradient that the identity has in eager mode.
"""

import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch

_ATTRIBUTE_NAME = "_meshwright_annotation"

_library = torch.library.Library("meshwright", "FRAGMENT")
_library.define("annotate(Tensor x, str op, str mesh_name, str mesh_definition, str placements) -> ()")
_library.impl("annotate", lambda *arguments: None, "CompositeExplicitAutograd")
#: Dead code elimination would otherwise remove a call that has no result.
ANNOTATE_OP = torch.fx.node.has_side_effect(torch.ops.meshwright.annotate.default)


class Annotation(NamedTuple):
    """The operands of a `dist.shard` or `dist.reshard`, in MLIR syntax."""

    #: "shard" or "reshard".
    op: str
    mesh_name: str
    #: The text that follows the name in `dist.mesh`, such as `["x" = 2] ranks [0, 1]`.
    mesh_definition: str
    #: For example, `[shard(0), replicate]`.
    placements: str


class _ParameterCopier:
    """Makes `copy.deepcopy` preserve the annotation of a parameter. `Parameter.__deepcopy__` omits all attributes."""

    def __init__(self, parameter: torch.nn.Parameter):
        self._get_parameter: Any = weakref.ref(parameter)

    def copy_parameter(self, memo: dict[int, Any]) -> torch.Tensor:
        parameter = self._get_parameter()
        result: torch.Tensor = type(parameter).__deepcopy__(parameter, memo)
        set_annotation(result, Annotation(*vars(parameter)[_ATTRIBUTE_NAME]))
        return result

    def get_pickled_state(self) -> dict[str, Any]:
        """Omits this object's methods, so that `torch.load` accepts a saved parameter under `weights_only`."""
        attributes = vars(self._get_parameter())
        return {name: value for name, value in attributes.items() if name not in ("__deepcopy__", "__getstate__")}


def set_annotation(tensor: torch.Tensor, annotation: Annotation) -> None:
    """Stores `annotation` on `tensor`, for any later trace in which `tensor` is a weight or an input."""
    vars(tensor)[_ATTRIBUTE_NAME] = tuple(annotation)
    if isinstance(tensor, torch.nn.Parameter):
        copier = _ParameterCopier(tensor)
        vars(tensor).update(__deepcopy__=copier.copy_parameter, __getstate__=copier.get_pickled_state)


def get_annotation(tensor: object) -> Annotation | None:
    fields = getattr(tensor, _ATTRIBUTE_NAME, None)
    return Annotation(*fields) if fields else None


def trace_annotation(tensor: torch.Tensor, annotation: Annotation) -> torch.Tensor:
    """Returns a view of `tensor`, to which `annotation` applies in the graph that is being traced."""
    view: torch.Tensor = torch.ops.aten.alias.default(tensor)
    ANNOTATE_OP(view, *annotation)
    return view


def find_annotations(graph: torch.fx.Graph) -> dict[torch.fx.Node, list[tuple[torch.fx.Node, Annotation]]]:
    """Maps each annotated node of `graph` to its calls of `ANNOTATE_OP` and their annotations, in program order.

    If `forward` discards the result of `shard_tensor`, the annotation applies to its argument instead of to the view.
    """
    annotations = defaultdict(list)
    for call in graph.find_nodes(op="call_function", target=ANNOTATE_OP):
        node, annotation = call.args[0], Annotation(*call.args[1:])
        # Under no_grad, the tracer detaches the operand of every op, including `ANNOTATE_OP`.
        skipped_ops = [torch.ops.aten.detach.default]
        if annotation.op == "shard":
            skipped_ops.append(torch.ops.aten.alias.default)
        while node.target in skipped_ops and len(node.users) == 1:
            node = node.args[0]
        annotations[node].append((call, annotation))
    return dict(annotations)
