"""gpulaunch's hook into a rank's Python. It only reports; the launcher decides.

This part runs at every start, so it is small and imports nothing. reporter.py, beside it, is
run when there is something to say. A failure in either must never fail the job.
"""

import atexit
import os
import sys

HERE = os.path.dirname(__file__)
PID = os.getpid()
# Taken out of the environment, so that subprocesses and DataLoader workers are left alone.
SETTINGS = os.environ.pop("GPULAUNCH_HOOK", "")
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
PATCHED = (
    "argparse",
    "pdb",
    "torch.cuda",
    "torch.distributed.constants",
    "torch.distributed.distributed_c10d",
)
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

reporter: "dict[str, Any]" = {}
sources: "list[bytes]" = []


def report(event: str, *arguments: object) -> None:
    try:
        if not reporter:
            names = {"__name__": "gpulaunch_reporter"}
            exec(compile(sources[0], f"{HERE}/reporter.py", "exec"), names)
            reporter.update(names)
            reporter["configure"](SETTINGS, PID, VISIBLE)
        reporter[event](*arguments)
    except Exception:
        pass


def patch(module: "Any") -> None:
    if module.__name__ != "argparse":
        report("on_import", module)
        return
    # A usage error is printed and turned into SystemExit, which no hook sees.
    error = module.ArgumentParser.error

    def report_error(parser: object, message: str) -> None:
        report("on_usage_error", message)
        error(parser, message)

    module.ArgumentParser.error = report_error


class ImportWatcher:
    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name not in PATCHED:
            return None
        finders: Any = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in finders:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                # Only this kind of loader serves one module alone.
                if type(spec.loader).__name__ == "SourceFileLoader":
                    self.patch_after_loading(spec.loader)
                return spec
        return None

    def patch_after_loading(self, loader: "Any") -> None:
        def exec_module(module: object) -> None:
            del loader.exec_module
            loader.exec_module(module)
            patch(module)

        loader.exec_module = exec_module


def on_exit() -> None:
    # sys.last_value covers scripts that replace sys.excepthook.
    error = getattr(sys, "last_value", None)
    if reporter or error or os.environ.get("CUDA_VISIBLE_DEVICES") != VISIBLE:
        report("on_exit", error)


def install() -> None:
    # Read now: by the time it is needed, the folder may have stalled or been cleaned.
    try:
        with open(f"{HERE}/reporter.py", "rb") as file:
            sources.append(file.read())
    except OSError:
        return
    previous = sys.excepthook

    def excepthook(kind: "Any", error: BaseException, traceback: "Any") -> None:
        if getattr(sys, "last_value", None) is error:  # and not the script printing a handled one
            report("on_exception", error)
        previous(kind, error, traceback)

    sys.excepthook = excepthook
    sys.meta_path.insert(0, ImportWatcher())
    atexit.register(on_exit)
    if "argparse" in sys.modules:
        patch(sys.modules["argparse"])


def run_hidden_sitecustomize() -> None:
    """Leaves the search path, and runs the sitecustomize that this one hides."""
    sys.path[:] = [entry for entry in sys.path if entry != HERE]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != HERE]
    if rest:
        os.environ["PYTHONPATH"] = ":".join(rest)
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


try:
    run_hidden_sitecustomize()
finally:
    if SETTINGS and sys.version_info >= (3, 8):
        install()
