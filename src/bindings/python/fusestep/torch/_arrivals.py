# SPDX-License-Identifier: Apache-2.0
"""Makes the first use of a parameter wait until its new weights have come from the other ranks.

A module may use parameters that are not its own, and so may a script. So until it has arrived, a
parameter belongs to a subclass that sees every operation on it.
"""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from .. import Error

_ATTRIBUTES = "grad", "requires_grad", "shape", "dtype", "device", "layout", "ndim", "is_leaf"
_NEED_NO_WEIGHTS = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
        Tensor.grad.__set__,  # type: ignore[union-attr]
        Tensor.size,
        Tensor.dim,
        Tensor.numel,
    )
)

_Function = TypeVar("_Function", bound=Callable[..., Any])
_never_compiled: Callable[[_Function], _Function] = torch.compiler.disable
_as_plain_tensors: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunctionSubclass

_awaited: dict[int, tuple[Tensor, Callable[[], object]]] = {}
_module_hook: list[RemovableHandle] = []


class _ArrivingParameter(Parameter):
    @classmethod
    @_never_compiled  # a compiled graph would leave the wait out
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in _NEED_NO_WEIGHTS:
            with _as_plain_tensors():
                return function(*arguments, **keywords)
        wait_for(tree_leaves((arguments, keywords)))
        with _as_plain_tensors() if _are_plain(_types) else nullcontext():
            return function(*arguments, **keywords)

    # Parameter's own methods would give the copy this class.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        wait_for([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        wait_for([self])
        return self.__reduce_ex__(protocol)


def _are_plain(types: Iterable[type]) -> bool:
    return all(kind is _ArrivingParameter for kind in types)


def can_await(param: Tensor) -> bool:
    """Whether its wait can be put off. PyTorch's compiler cannot handle our subclass and hook."""
    # If PyTorch renames its count of compiled frames, we assume that there are some.
    if getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 1) > 0:
        return False
    return type(param) in (Parameter, _ArrivingParameter)


def expect(param: Tensor, wait: Callable[[], object]) -> None:
    """`wait` is called before the parameter's first use."""
    wait_for([param])  # another optimizer may have stepped it
    _awaited[id(param)] = param, wait
    param.__class__ = _ArrivingParameter
    if not _module_hook:
        _module_hook.append(register_module_forward_pre_hook(_before_forward))


def wait_for(params: Iterable[object]) -> None:
    for param in params:
        if type(param) is _ArrivingParameter:
            try:
                if (entry := _awaited.get(id(param))) is not None:
                    entry[1]()
            finally:
                param.__class__ = Parameter  # type: ignore[assignment]
                _awaited.pop(id(param), None)
    if _module_hook and not _awaited:
        _module_hook.pop().remove()


def stop_waiting_for(params: Iterable[object]) -> None:
    """Like `wait_for`, but leaves the error of a failed transfer for the next step to raise."""
    for param in params:
        if type(param) is _ArrivingParameter:
            with suppress(Error):
                wait_for([param])


def _raise(message: str) -> NoReturn:
    raise Error(message)


def settle(params: Iterable[Tensor]) -> None:
    """Like `wait_for`, but leaves the error of a failed transfer for the parameter's first use."""
    for param in params:
        try:
            wait_for([param])
        except Error as error:
            expect(param, partial(_raise, str(error)))


# A child, such as a data loader, gets a copy of the weights and has no way to wait for them.
os.register_at_fork(before=lambda: settle([param for param, _ in _awaited.values()]))


@_never_compiled
def _before_forward(module: Module, _inputs: object) -> None:
    """Waits for the weights that a module may read without going through our subclass.

    An extension may read its module's own parameters. Compiled, scripted and transformed code may
    read any. In evaluation, some modules also take another path if they meet a subclass.
    """
    needs_all = (
        hasattr(module, "_orig_mod")
        or isinstance(module, torch.jit.ScriptModule)
        or torch._C._are_functorch_transforms_active()
        or not torch.is_grad_enabled()
    )
    if needs_all:
        wait_for([param for param, _ in _awaited.values()])
    else:
        wait_for(module._parameters.values() if module.training else module.parameters())
