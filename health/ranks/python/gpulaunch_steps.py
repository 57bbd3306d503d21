"""Counts optimizer steps, and times the waits for data and the garbage collector.

Its wrappers run in the training loop, so they only read a clock and add. They make no CUDA call.
They are written out, and do not use `wrap`, because TorchDynamo must trace them with no graph break.

It wraps `step` itself. Torch's global optimizer hooks are missing in 1.13, torch.compile removes
them up to 2.2, and a counter in them is recompiled at every step.
"""

from __future__ import annotations

import functools
import gc
import itertools
import os
import sys
from _thread import get_native_id
from time import monotonic
from types import CodeType, FunctionType, ModuleType
from typing import Any, Callable, Iterator

from gpulaunch_process import get_ident, wrap

TORCH_THREAD = get_ident()
Function = Callable[..., Any]


class Work:
    def __init__(self) -> None:
        self.steps = self.batches = self.workers = 0
        self.first_step = self.last_step = self.first_batch = 0.0
        self.data = self.epoch_starts = self.gc = 0.0  # seconds
        self.waiting_since = 0.0
        self.stepping = False
        self.stepped: set[int] = set()  # the optimizers whose next step begins a new one
        self.thread = self.native_thread = 0  # that made the last step


work = Work()
is_compiling: Callable[[], bool] = bool  # always False, until patch_dynamo replaces it
traced_step: object  # see TRACED_STEP


def note_step(optimizer: object) -> None:
    """Several optimizers make one step together, until one of them steps again."""
    if work.stepping:
        return
    if id(optimizer) in work.stepped or not work.steps:
        work.stepped.clear()
        work.last_step = monotonic()
        work.first_step = work.first_step or work.last_step
        work.steps += 1
    work.stepped.add(id(optimizer))
    if work.thread != get_ident():
        work.thread, work.native_thread = get_ident(), get_native_id()


# How compiled steps are counted. TorchDynamo guards on every value that compiled code reads, so
# `steps += 1` would be recompiled at every step. It needs no guard for a plain assignment, and
# repeats that after each run of the graph. So compiled code only assigns to `traced_step`, which
# patch_dynamo turns into a property whose setter counts the step. From torch 2.4 on the assignment
# must be to a global of this module, and before that to an attribute of `with_traced_step`.
TRACED_STEP = {"traced_step": property(fset=lambda _, optimizer: note_step(optimizer))}
with_traced_step: Any = None


def run_step(function: Function, optimizer_at: int, args: Any, kwargs: Any) -> Any:
    """Only the outermost call counts: ZeRO steps once for each group, and AMP may not step."""
    global traced_step
    optimizer = args[optimizer_at] if len(args) > optimizer_at else kwargs.get("optimizer")
    if is_compiling():
        result = function(*args, **kwargs)
        if with_traced_step is None:
            traced_step = optimizer
        else:
            with_traced_step.traced_step = optimizer
        return result
    if work.stepping:
        return function(*args, **kwargs)
    work.stepping = True
    try:
        result = function(*args, **kwargs)
    finally:
        work.stepping = False
    note_step(optimizer)
    return result


class Counter:
    """In a pickle, it stands for the counter of the process that loads it, or for None. Checkpoints
    hold its name in `sys` and the call of `run_step`, so neither may change."""

    def __init__(self) -> None:
        self.run_step = run_step

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (sys, "_gpulaunch_counter", None)


COUNTER = vars(sys)["_gpulaunch_counter"] = Counter()


def counting(function: Function, optimizer_at: int) -> Function:
    """cloudpickle and dill may save the wrapper's code, closure and globals, and it must then run
    where there is no hook. So its globals are those of a module that every Python has."""
    counter: Counter | None = COUNTER

    def step(*args: Any, **kwargs: Any) -> Any:
        if counter is None:
            return function(*args, **kwargs)
        return counter.run_step(function, optimizer_at, args, kwargs)

    wrapper = FunctionType(step.__code__, vars(functools), closure=step.__closure__)
    functools.update_wrapper(wrapper, function)
    vars(wrapper)["gpulaunch_counter"] = counter
    return wrapper


def without_counting(call: object) -> Iterator[None]:
    was_stepping, work.stepping = work.stepping, True
    yield
    work.stepping = was_stepping


def patch_checkpoint(module: object) -> None:
    """This function makes a step only to create an optimizer's state, which a checkpoint fills."""
    wrap(module, "_init_optim_state", without_counting)


def count_steps(owner: type, name: str = "step", optimizer_at: int = 0) -> None:
    function = getattr(owner, name, None)
    if isinstance(function, FunctionType) and not vars(function).get("gpulaunch_counter"):
        setattr(owner, name, counting(function, optimizer_at))


def patch_scaler(module: Any) -> None:
    count_steps(module.GradScaler, optimizer_at=1)


def patch_deepspeed(module: Any) -> None:
    count_steps(module.DeepSpeedEngine, "_take_model_step")


def patch_optimizer(module: Any) -> None:
    """torch calls this method when an optimizer is made or loaded, to wrap its step for the
    profiler. Ours must be inside that wrapper, which TorchDynamo removes up to torch 2.2."""
    name = "_patch_step_function"
    if not hasattr(module.Optimizer, name):
        name = "_hook_for_profile"
    original = getattr(module.Optimizer, name)

    @functools.wraps(original)
    def prepare(self: object) -> Any:
        if not is_compiling():
            count_steps(type(self))
            work.stepped.add(id(self))
        return original(self)

    setattr(module.Optimizer, name, prepare)


def timing(function: Function, batches: int) -> Function:
    """Times a method of a loader or its iterator. `batches` is how many it returns: 0 or 1."""

    @functools.wraps(function)
    def load(self: Any) -> Any:
        # The training does not wait while another thread loads.
        if is_compiling() or work.waiting_since or get_ident() not in (TORCH_THREAD, work.thread):
            return function(self)
        known = vars(self)
        starts_workers = not batches or known.get("_num_yielded") == 0
        began = work.waiting_since = monotonic()
        try:
            result = function(self)
        finally:
            work.waiting_since = 0.0
            seconds = monotonic() - began
            work.data += seconds
        work.first_batch = work.first_batch or batches * (began + seconds)
        work.batches += batches
        work.workers = known.get("_num_workers", known.get("num_workers", 0))
        is_kept = known.get("_persistent_workers", known.get("persistent_workers"))
        if starts_workers and work.workers and not is_kept:
            work.epoch_starts += seconds
        return result

    return load


def patch_loader(module: Any) -> None:
    module.DataLoader.__iter__ = timing(module.DataLoader.__iter__, 0)
    module._BaseDataLoaderIter.__next__ = timing(module._BaseDataLoaderIter.__next__, 1)


def patch_dynamo(eval_frame: Any) -> None:
    """Sets up TRACED_STEP, and tells TorchDynamo to compile none of our functions on their own after
    a graph break. It can still trace them as a part of the script's code."""
    global is_compiling, with_traced_step
    torch = sys.modules["torch"]
    compiler = getattr(torch, "compiler", None)
    is_compiling = getattr(compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
    if torch.__version__.split(".")[:2] in (["2", minor] for minor in "0123"):
        with_traced_step = type("WithTracedStep", (), TRACED_STEP)()
    else:
        sys.modules[__name__].__class__ = type("WithTracedStep", (ModuleType,), TRACED_STEP)
    functions: Any = [note_step, run_step, counting, count_steps, patch_optimizer, timing]
    functions.append(TRACED_STEP["traced_step"].fset)
    for function in functions:
        for code in (function.__code__, *function.__code__.co_consts):
            if isinstance(code, CodeType):
                eval_frame.skip_code(code)


# Timing the garbage collector
#
# The collector calls callback("start", info) and callback("stop", info). That must run no Python
# code: a signal handler could run inside it, and its KeyboardInterrupt or SystemExit would be lost.
# So the callback is getattr on an object with the properties `start` and `stop`, and those are made
# of C functions. Each takes the next value of `total = monotonic() - total`, which after a "stop" is
# the time spent collecting.

totals = itertools.accumulate(iter(monotonic, None), float.__rsub__)
stores = map(functools.partial(setattr, work, "gc"), totals)


class Collector:
    start = property(functools.partial(next, totals))
    stop = property(functools.partial(next, stores))


GC_CALLBACK = functools.partial(getattr, Collector())


def start_timing_gc() -> None:
    if GC_CALLBACK not in gc.callbacks:  # a forked child has inherited it
        gc.callbacks.append(GC_CALLBACK)


def report() -> dict[str, object]:
    """Returns what the launcher reads into its struct work."""
    found = {name: value for name, value in vars(work).items() if type(value) in (int, float)}
    del found["thread"]
    if since := found.pop("waiting_since"):
        found["data"] += monotonic() - since
    return {**found, "has_optimizer": bool(work.stepped)}


# A forked child counts from zero.
os.register_at_fork(after_in_child=work.__init__)  # type: ignore[misc]
