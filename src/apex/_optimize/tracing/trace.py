"""One trace: the code runs on stand-ins for its tensors, in a thread of its own, and leaves nothing behind."""

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from apex._optimize.tracing.inference import Ambience
from apex._optimize.tracing.observer import Observer
from apex._optimize.tracing.reach import Assumptions, Reach
from apex._optimize.tracing.recorder import Recorder
from apex._optimize.tracing.refusal import Refusal
from apex._optimize.tracing.replaced import rely_on_pytorchs_functions
from apex._optimize.tracing.signature import Meta, bind, mapped, templates
from apex._optimize.tracing.sizes import Condition, Scope
from apex._runtime.garbage import without_collections

# The threads that are tracing now. In them, optimized modules run their own code.
tracers: set[int] = set()


class Call(NamedTuple):
    module: nn.Module  # which all paths are relative to
    function: Callable[..., Any]
    is_method: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    ambience: Ambience


class Trace(NamedTuple):
    """It holds for calls that fit the template and meet the conditions, while the assumptions hold."""

    template: tuple[Meta, ...]
    conditions: list[Condition]
    assumptions: Assumptions
    graph: fx.Graph | None
    used_places: list[int]
    refusal: str

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        values = bind(self.template, tensors)
        return values is not None and all(condition.holds(values) for condition in self.conditions)


def trace(call: Call, admit: Callable[[nn.Module, Reach], None]) -> Trace:
    """The first guess at the varying sizes that gives a graph, or else the first guess."""
    # A refused trace leaves cycles of frames, which must not keep the caller's tensors and their graph alive.
    blanks = {id(tensor): torch.empty(0, device="meta") for tensor in call.tensors}
    args, kwargs = mapped(lambda value: blanks.get(id(value), value), (call.args, call.kwargs))
    blank, failures = call._replace(args=args, kwargs=kwargs, tensors=list(blanks.values())), []
    for template in templates(call.tensors):
        scope = Scope(bind(template, call.tensors) or ())
        # A new thread has none of the caller's modes, hooks on saved tensors, profilers or debuggers.
        # The finalizers that the garbage collector runs would be taken for the model's code.
        with without_collections(), concurrent.futures.ThreadPoolExecutor(1) as thread:
            found = thread.submit(contextvars.copy_context().run, _trace, blank, template, scope, admit).result()
        if found.graph is not None:
            return found
        failures.append(found)
    return failures[0]


def _context() -> dict[Any, int]:
    return {variable: id(value) for variable, value in contextvars.copy_context().items()}


def _trace(call: Call, template: tuple[Meta, ...], scope: Scope, admit: Callable[[nn.Module, Reach], None]) -> Trace:
    reach = Reach(call.module)
    paths = {module: path for path, module in call.module.named_modules()}
    observer = Observer(reach, lambda module: admit(module, reach))
    recorder = Recorder(reach, observer, scope, call.ambience, paths)
    tokens = dict(zip(map(id, call.tensors), recorder.add_inputs(template)))
    args, kwargs = mapped(lambda value: tokens.get(id(value), value), (call.args, call.kwargs))
    given, context = mapped(id, (args, kwargs)), _context()
    _, device_type, autocast, has_gradients = call.ambience
    torch.set_grad_enabled(has_gradients)
    tracers.add(threading.get_ident())
    try:
        rely_on_pytorchs_functions(reach)
        reach.visit(call.function)
        if call.is_method:
            reach.visit(call.module)
            # A block's own hooks, such as FSDP's, run around its forward, and are on none of its parts.
            is_block = any(list(child.children()) for child in call.module.children())
            if call.function.__name__ == "forward" and not is_block:
                observer.check_call(call.module)
        with torch.autocast(device_type, autocast, enabled=autocast is not None), recorder:
            observer.start()
            try:
                result = call.function(*((call.module,) if call.is_method else ()), *args, **kwargs)
            finally:
                observer.stop()
        recorder.finish(result)
    except Refusal as refusal:
        observer.refuse(refusal)
    except Exception as error:
        observer.refuse(f"raises {type(error).__name__} when traced")
    finally:
        tracers.discard(threading.get_ident())
    if reach.undo_changes() or mapped(id, (args, kwargs)) != given:
        observer.refuse("changes a list, dict or set")
    if _context() != context:
        observer.refuse("sets a context variable")
    why = observer.refusal(paths)
    graph = None if why else recorder.graph
    return Trace(template, scope.conditions, reach.assumptions(), graph, recorder.used_places, why)
