"""A rank that takes 2 GiB through the CUDA runtime in argv[1], and shares it with a daemon."""

import ctypes
import os
import signal
import sys

cuda = ctypes.CDLL(sys.argv[1])
assert cuda.cudaSetDevice(0) == 0
assert cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2 << 30)) == 0
if os.fork():
    print(os.getpid(), flush=True)
else:
    os.setsid()
signal.pause()
