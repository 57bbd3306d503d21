"""Imports torch, and says on descriptor 3 whether that worked and what it was built for."""

from __future__ import annotations

import json
import os


def facts() -> dict[str, object]:
    try:
        import torch
        import torch.distributed as dist
    except Exception as error:
        text = f"{type(error).__name__}: {error}"[:2000]
        return {"error": text.encode(errors="replace").decode()}
    # torch.cuda.get_arch_list() answers only where it sees a GPU, and we show it none.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return {"nccl": dist.is_available() and dist.is_nccl_available(), "architectures": flags or ""}


if __name__ == "__main__":
    os.write(3, json.dumps({"torch": facts()}).encode() + b"\n")
    os._exit(0)
