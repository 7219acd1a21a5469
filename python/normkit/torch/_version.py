"""Refuses an old PyTorch, before another file fails on it in some obscure way."""

import torch

if torch.__version__ < "2.10.0.dev0":
    raise ImportError(f"normkit.torch needs PyTorch 2.10 or later, not {torch.__version__}")
