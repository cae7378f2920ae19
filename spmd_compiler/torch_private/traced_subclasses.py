"""A patch that makes Dynamo trace a tensor subclass as a plain tensor, and pass the backend the instance itself.

Dynamo would trace the subclass's `__torch_function__`. That breaks the graph at each op on MONAI's MetaTensor, and
compiles anew for each value of an attribute.
"""

import functools
import typing
from typing import Any

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import BuiltinVariable, TensorVariable, builder

from spmd_compiler import package
from spmd_compiler.torch_private.subclasses import is_plain_subclass

BACKEND_NAMES = ("spmd", "spmd_backend")
_PLAIN = torch.empty(0, device="cpu")


@functools.cache
def trace_subclasses_as_plain() -> None:
    """Patch Dynamo, for our backends only. Call it before Dynamo traces for one of them."""
    infer, type_of, is_instance, has_attribute = (
        builder.infer_subclass_type,
        BuiltinVariable.call_type,
        BuiltinVariable.call_isinstance,
        TensorVariable.call_obj_hasattr,
    )

    def infer_subclass_type(value: Any) -> Any:
        if is_plain_subclass(value) or value.__class__ is not type(value):  # the latter poses as a subclass
            graph: Any = InstructionTranslator.current_tx().output
            if is_for_us(graph):
                graph.spmd_examples = [*_examples(graph), value]
                return None
        return infer(value)

    def call_type(self: Any, tx: Any, obj: Any) -> Any:
        file = tx.f_code.co_filename
        is_for_the_user = package.is_users_file(file) or package.is_ours(file)
        if isinstance(obj, TensorVariable) and _examples(tx.output) and is_for_the_user:
            _ask_the_real_tensor("type")
        return type_of(self, tx, obj)

    def call_isinstance(self: Any, tx: Any, arg: Any, classes: Any) -> Any:
        if isinstance(arg, TensorVariable) and _examples(tx.output):
            asked = classes.as_python_constant()
            if any(isinstance(x, asked) for x in _examples(tx.output)) and not isinstance(_PLAIN, asked):
                _ask_the_real_tensor("isinstance")
        return is_instance(self, tx, arg, classes)

    def call_obj_hasattr(self: Any, tx: Any, name: str) -> Any:
        if any(hasattr(x, name) for x in _examples(tx.output)) and not hasattr(torch.Tensor, name):
            _ask_the_real_tensor("hasattr")
        return has_attribute(self, tx, name)

    builder.infer_subclass_type = infer_subclass_type
    BuiltinVariable.call_type = call_type  # type: ignore[method-assign, assignment]
    BuiltinVariable.call_isinstance = call_isinstance  # type: ignore[method-assign, assignment]
    TensorVariable.call_obj_hasattr = call_obj_hasattr  # type: ignore[method-assign]
    BuiltinVariable.call_function_handler_cache.clear()


def is_for_us(graph: Any) -> bool:
    """Return whether Dynamo is making this `OutputGraph` for one of our backends."""
    return getattr(graph.compiler_fn, "__name__", None) in BACKEND_NAMES


def _examples(graph: Any) -> list[torch.Tensor]:
    return getattr(graph, "spmd_examples", [])


def _ask_the_real_tensor(question: str) -> typing.NoReturn:
    explanation = "A tensor's subclass is known only once the graph has run."
    unimplemented(gb_type=f"{question} asks for a tensor subclass", context="", explanation=explanation, hints=[])


def plain_example(x: Any) -> Any:
    """Strip the subclass from a backend's example input, and keep Dynamo's record of its dynamic sizes."""
    if not is_plain_subclass(x):
        return x
    with torch._C.DisableTorchFunctionSubclass():
        plain = x.as_subclass(torch.Tensor).detach().requires_grad_(x.requires_grad)
        plain = plain if x.is_leaf else plain.clone()
    if (context := torch._guards.TracingContext.try_get()) and x in context.tensor_to_context:
        context.tensor_to_context[plain] = context.tensor_to_context[x]
    return plain
