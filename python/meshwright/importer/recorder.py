"""Records the ATen ops of a call as an FX graph, like torch.export but several times faster.

torch.export spends milliseconds on each op, to infer its result and to generate and check Python code. The recorder
infers each distinct op once, so a layer that equals an earlier one costs little more than its Python code. That code
still runs for every layer, so no difference between layers can be missed.

The recorder covers only common ops, and reports no errors: for anything else, the caller uses torch.export.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.importer.graph import SourceLocation
from meshwright.importer.locations import LocationTracker
from meshwright.importer.shape_inference import InferredResult, ShapeInference, TensorMetadata

aten = torch.ops.aten

#: Autograd would decompose composite ops, such as linear, before they reach a dispatch mode.
_AUTOGRAD_KEYS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))
        for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
    ),
)
#: The recorder's tensors have no autograd history, so these would differ from eager mode.
_AUTOGRAD_ATTRIBUTES = {"grad_fn", "is_leaf", "_base", "_is_view", "retain_grad"}
_IN_PLACE_OP_NAMES = """
    add sub mul div neg exp clamp masked_fill relu sigmoid tanh silu tril triu scatter scatter_add index_add index_put
    copy
"""
#: Maps an in-place op to its out-of-place form. All overloads with the same name correspond.
_OUT_OF_PLACE_OPS = {getattr(aten, f"{name}_"): getattr(aten, name) for name in _IN_PLACE_OP_NAMES.split()}


class Program(NamedTuple):
    """A traced graph, from the recorder or from torch.export."""

    graph: torch.fx.Graph
    graph_signature: ExportGraphSignature
    #: The tensors that are neither parameters nor buffers, by the `target` of their input specs.
    constants: Mapping[str, object]
    output_names: list[str]


class _RecordingAborted(BaseException):
    """Unwinds `forward`. It is not an `Exception`, which `forward` might handle."""


@dataclass(slots=True, eq=False)
class _Storage:
    """The memory that a tensor shares with its views."""

    meta_storage: torch.UntypedStorage
    #: False for an input, a weight or a constant.
    is_writable: bool
    tensors: list["_TracedTensor"]


@dataclass(slots=True, eq=False)
class _TracedTensor:
    fake: torch.Tensor
    metadata: TensorMetadata
    storage: _Storage
    #: The node that computes the current elements, or None after a write through another view of `storage`.
    node: torch.fx.Node | None


def record_program(
    root: torch.nn.Module, inputs: Sequence[torch.Tensor], default_location: SourceLocation
) -> Program | None:
    """Traces `root(*inputs)`, which returns a dict of tensors. Returns None if the call needs torch.export."""
    try:
        return _Recorder(root, default_location).record_call(inputs)
    except (Exception, _RecordingAborted):  # torch.export raises the error again, unless only the recorder fails.
        return None


@contextlib.contextmanager
def _disable_backend_ops() -> Iterator[None]:
    """Keeps composite ops from decomposing into those of oneDNN, NNPACK or cuDNN."""
    with contextlib.ExitStack() as stack:
        for name in ("mkldnn", "nnpack", "cudnn"):
            set_flags = getattr(torch.backends, name).set_flags
            stack.callback(set_flags, *set_flags(False))
        yield


def _get_autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class _Recorder(TorchDispatchMode):
    def __init__(self, root: torch.nn.Module, default_location: SourceLocation):
        super().__init__()
        self._root = root
        self._graph = torch.fx.Graph()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._locations = LocationTracker(root, default_location)
        self._is_aborted = False
        self._outer_autocast_depth = _get_autocast_depth()
        #: By the `id` of a fake tensor, or of a real tensor that `_real_tensors` keeps alive.
        self._tensors: dict[int, _TracedTensor] = {}
        self._real_tensors: dict[str, torch.Tensor] = {}
        self._input_specs: dict[torch.fx.Node, InputSpec] = {}
        self._weight_ids = {id(x) for x in itertools.chain(root.parameters(), root.buffers())}
        self._attribute_paths = {
            id(value): f"{path}.{name}"
            for path, module in root.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor)
        }

    def record_call(self, inputs: Sequence[torch.Tensor]) -> Program:
        if torch.is_inference_mode_enabled() or any(map(_is_compiled, self._root.modules())):
            raise NotImplementedError("inference mode or a compiled module")
        fake_weights = self._add_weights(InputKind.PARAMETER, dict(self._root.named_parameters(remove_duplicate=False)))
        fake_weights |= self._add_weights(InputKind.BUFFER, dict(self._root.named_buffers(remove_duplicate=False)))
        traced_inputs = [self._add_placeholder(InputKind.USER_INPUT, None, x) for x in inputs]
        with self._activate_modes():
            results = torch.func.functional_call(
                self._root, fake_weights, tuple(x.fake for x in traced_inputs), tie_weights=False
            )
        if self._is_aborted or self._locations.is_ambiguous:
            raise _RecordingAborted
        outputs = [self._get_node(self._find_tensor(x)) for x in results.values()]
        self._graph.output(tuple(outputs))
        signature = ExportGraphSignature(
            [self._input_specs[node] for node in self._graph.find_nodes(op="placeholder")],
            [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in outputs],
        )
        return Program(self._graph, signature, self._real_tensors, list(results))

    @contextlib.contextmanager
    def _activate_modes(self) -> Iterator[None]:
        with _compiling_state_context(), _disable_backend_ops(), self._fake_mode:
            self._inference = ShapeInference()
            with (
                self._locations.track_calls(),
                torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS),
                self,
                _CallFilter(self),
            ):
                yield

    def abort_recording(self) -> _RecordingAborted:
        """Returns the exception to raise. The recording stays invalid even if `forward` handles it."""
        self._is_aborted = True
        return _RecordingAborted()

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        try:
            with torch._C.DisableTorchFunction():
                if func._schema.is_mutable:
                    return self._record_write(func, args, kwargs or {})
                return self._record_op(func, args, kwargs or {})
        except Exception as error:
            raise self.abort_recording() from error

    def _record_op(self, op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            op = aten.lift_fresh_copy.default
        operands: list[_TracedTensor] = []

        def get_operand_node(tensor: torch.Tensor) -> torch.fx.Node:
            operands.append(self._find_tensor(tensor))
            return self._get_node(operands[-1])

        node = self._add_node(op, *_map_tensors(get_operand_node, args, kwargs))
        storages = [x.storage for x in operands]
        operand_key = tuple(
            (x.metadata, x.fake.requires_grad, operands.index(x), storages.index(x.storage)) for x in operands
        )
        fake_args, fake_kwargs = _map_tensors(lambda x: self._tensors[id(x)].fake, args, kwargs)
        inferred = self._inference.infer_results(op, fake_args, fake_kwargs, [x.fake for x in operands], operand_key)
        if isinstance(inferred, InferredResult):
            return self._add_result(node, inferred, operands)
        node.meta["val"] = inferred and [
            self._add_result(self._add_node(operator.getitem, (node, index), {}), result, operands)
            for index, result in enumerate(inferred)
        ]
        return node.meta["val"]

    def _record_write(self, op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        """Records an in-place op as its out-of-place form. The other views of its target become unusable,
        except a tensor of which the target is a slice."""
        target = self._find_tensor(args[0])
        if op is aten.detach_.default and not target.fake.requires_grad:
            return target.fake
        views = target.storage.tensors
        has_detached_view = any(x.node and x.fake.requires_grad != target.fake.requires_grad for x in views)
        if not target.storage.is_writable or has_detached_view or 0 in target.metadata.strides:
            raise NotImplementedError("a write that outlives the call, bypasses autograd or overlaps itself")
        result = self._record_op(getattr(_OUT_OF_PLACE_OPS[op.overloadpacket], op._overloadname), args, kwargs)
        if (result.shape, result.dtype) != (target.fake.shape, target.fake.dtype):
            raise NotImplementedError("a write that converts its result")
        slice_node = self._get_node(target)
        sliced_node = slice_node.args[0] if slice_node.target is aten.slice.Tensor else None
        base = next((view for view in views if sliced_node and view.node is sliced_node), None)
        for view in views:
            view.node = None
            torch.autograd.graph.increment_version(view.fake)
        target.node = self._tensors[id(result)].node
        target.fake.requires_grad = result.requires_grad
        if base:
            base.node = self._add_node(aten.slice_scatter.default, (sliced_node, target.node, *slice_node.args[1:]), {})
            base.node.meta["val"], base.fake.requires_grad = base.fake, result.requires_grad
        return target.fake

    def _add_node(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.fx.Node:
        if torch._C._is_any_autocast_enabled() or torch.is_inference_mode_enabled():
            raise NotImplementedError("autocast or inference mode")
        node = self._graph.create_node(
            "call_function", op, tuple(args), dict(kwargs), name=f"n{len(self._graph.nodes)}"
        )
        node.meta["location"] = self._locations.get_current_location()
        node.meta["disables_autocast"] = _get_autocast_depth() > self._outer_autocast_depth
        return node

    def _add_result(self, node: torch.fx.Node, result: InferredResult, operands: list[_TracedTensor]) -> torch.Tensor:
        base = None if result.base_index is None else operands[result.base_index]
        if base and result.is_operand:
            tensor = base
        else:
            tensor = self._create_tensor(result.metadata, result.requires_grad, base.storage if base else None)
        tensor.node, node.meta["val"] = node, tensor.fake
        return tensor.fake

    def _create_tensor(self, metadata: TensorMetadata, requires_grad: bool, storage: _Storage | None) -> _TracedTensor:
        meta_tensor = metadata.create_meta_tensor(storage.meta_storage if storage else None)
        meta_tensor.requires_grad = requires_grad
        storage = storage or _Storage(meta_tensor.untyped_storage(), True, [])
        tensor = _TracedTensor(FakeTensor(self._fake_mode, meta_tensor, metadata.device), metadata, storage, None)
        storage.tensors.append(tensor)
        self._tensors[id(tensor.fake)] = tensor
        return tensor

    def _add_weights(self, kind: InputKind, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns a fake tensor for each of `weights`. Tied weights share one."""
        names = {id(weight): name for name, weight in weights.items()}
        fakes = {key: self._add_placeholder(kind, name, weights[name]).fake for key, name in names.items()}
        return {name: fakes[id(weight)] for name, weight in weights.items()}

    def _add_placeholder(self, kind: InputKind, target: str | None, real_tensor: torch.Tensor) -> _TracedTensor:
        if type(real_tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise NotImplementedError(f"a tensor of the class {type(real_tensor).__name__}")
        tensor = self._create_tensor(TensorMetadata.from_tensor(real_tensor), real_tensor.requires_grad, None)
        tensor.storage.is_writable = False
        if isinstance(real_tensor, torch.nn.Parameter):
            vars(tensor.fake)["_is_param"] = True
        tensor.node = node = self._graph.placeholder(f"p{len(self._input_specs)}")
        node.meta["val"] = tensor.fake
        self._input_specs[node] = InputSpec(kind, TensorArgument(node.name), target, kind == InputKind.BUFFER or None)
        return tensor

    def _find_tensor(self, tensor: torch.Tensor) -> _TracedTensor:
        """Returns the record of `tensor`. A real tensor becomes a constant of the graph at its first use."""
        if id(tensor) not in self._tensors:
            if tensor.requires_grad or id(tensor) in self._weight_ids:
                raise NotImplementedError("a weight that is not accessed through its module")
            target = self._attribute_paths.get(id(tensor), f"lifted_tensor_{len(self._real_tensors)}")
            self._real_tensors[target] = tensor
            self._tensors[id(tensor)] = self._add_placeholder(InputKind.CONSTANT_TENSOR, target, tensor)
        return self._tensors[id(tensor)]

    def _get_node(self, tensor: _TracedTensor) -> torch.fx.Node:
        if tensor.node is None:
            raise NotImplementedError("a read of a tensor that was changed through another view")
        return tensor.node


class _CallFilter(torch.overrides.TorchFunctionMode):
    """Aborts the recording at a call whose effect the recorder's dispatch mode would not see."""

    def __init__(self, recorder: _Recorder):
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        is_transformed = isinstance(func, torch._ops.HigherOrderOperator) or torch._C._are_functorch_transforms_active()
        flags = [*args[1:], *(kwargs or {}).values()] if name in ("requires_grad", "requires_grad_") else []
        if name in _AUTOGRAD_ATTRIBUTES or is_transformed or not all(flags):
            raise self._recorder.abort_recording()
        return func(*args, **(kwargs or {}))


def _is_compiled(module: torch.nn.Module) -> bool:
    compiled_types = torch.jit.ScriptModule, torch.fx.GraphModule, torch._dynamo.OptimizedModule
    return isinstance(module, compiled_types) or module._compiled_call_impl is not None


def _map_tensors(
    function: Callable[[torch.Tensor], object], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def map_argument(argument: object) -> object:
        if isinstance(argument, list | tuple):
            return [map_argument(x) for x in argument]
        return function(argument) if isinstance(argument, torch.Tensor) else argument

    return [map_argument(x) for x in args], {name: map_argument(x) for name, x in kwargs.items()}
