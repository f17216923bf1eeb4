"""`Trainer`, which stands in place of that of Hugging Face's transformers."""

from accrual.hf._trainer import Trainer

__all__ = ["Trainer"]
