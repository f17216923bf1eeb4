"""Makes transformers see a worker as one process with one device."""

import os

import torch

from accrual._settings import default_slots


def hide_local_rank() -> int:
    """Returns it. TrainingArguments would take it for torchrun's, and wait for a process group."""
    return int(os.environ.pop("LOCAL_RANK", 0)) if default_slots() else 0


def use_one_device(args: object, rank: int) -> None:
    """In place of the first GPU, or of DataParallel over all."""
    state = vars(args)
    if args.device.type == "cuda":  # type: ignore[attr-defined]
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        state["_n_gpu"] = 1
        state["_setup_devices"] = state["distributed_state"].device = device
