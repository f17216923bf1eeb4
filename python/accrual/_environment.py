"""A variable that cuBLAS reads once, at its first use, which may come before `join`."""

import os

# Some releases of PyTorch refuse a deterministic product on a GPU without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
