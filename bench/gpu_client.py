"""GPT-2 or ResNet-50 through the Python client, beside plain PyTorch on the same GPU.

Both sides have deterministic algorithms, bfloat16 autocast and one batch that is already on the
device. Plain PyTorch has a fused AdamW, and never waits for the GPU. Each run of Accrual has a
server of its own.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import accrual
from bench.common import in_turns, markdown_table, median, ratios, spread

STEPS, WARMUP_STEPS = 30, 10


def build(name: str) -> tuple[nn.Module, Callable[[], Tensor]]:
    if name == "gpt2":
        import transformers

        language_model: nn.Module = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        language_model.cuda()
        tokens = torch.randint(50257, (16, 1024), device="cuda")
        return language_model, lambda: language_model(input_ids=tokens, labels=tokens).loss
    import torchvision

    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    x = torch.rand(128, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    y = torch.arange(128, device="cuda")
    return model, lambda: nn.functional.cross_entropy(model(x), y)


def backward(loss_of: Callable[[], Tensor]) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of()
    loss.backward()
    return loss


def plainly(model: nn.Module, loss_of: Callable[[], Tensor]) -> float:
    """Milliseconds a step."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for step in range(STEPS):
        if step == WARMUP_STEPS:
            torch.cuda.synchronize()
            start = time.perf_counter()
        optimizer.zero_grad()
        backward(loss_of)
        optimizer.step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / (STEPS - WARMUP_STEPS)


def through_accrual(model: nn.Module, loss_of: Callable[[], Tensor], slots: int) -> float:
    """Milliseconds a batch."""
    optimizer, starts = torch.optim.AdamW(model.parameters(), 1e-5), []
    updates = STEPS if slots == 1 else STEPS // 2
    with (
        tempfile.TemporaryDirectory() as out,
        accrual.join(
            model, range(slots * updates), optimizer=optimizer, batch_size=1, slots=slots, out=out
        ) as job,
    ):
        for _ in job.batches():
            starts.append(time.perf_counter())
            job.step(backward(loss_of))
    rounds = starts[::slots][WARMUP_STEPS * updates // STEPS :]
    return 1000 * statistics.mean(b - a for a, b in itertools.pairwise(rounds)) / slots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["gpt2", "resnet50"])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    work = build(args.model)
    plain, *ours = in_turns(
        args.runs,
        functools.partial(plainly, *work),
        *(functools.partial(through_accrual, *work, slots) for slots in (1, 4)),
    )
    rows = [
        [
            label,
            spread(ratios(plain, times), ".2f"),
            f"{median(times, '.1f')} / {median(plain, '.1f')}",
        ]
        for label, times in zip(["1 slot", "4 slots"], ours, strict=True)
    ]
    head = f"{args.model} on {torch.cuda.get_device_name()}, {args.runs} runs"
    print(markdown_table([[head, "speed ratio", "ms a batch"], *rows]), end="")


if __name__ == "__main__":
    main()
