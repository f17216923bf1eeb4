"""The GPU benchmark's peer: PyTorch with its whole training step in one CUDA graph.

The data is on the device, already scaled, rounded and channels-last. cuDNN times its algorithms,
and may take those whose sums vary. The optimizer is fused, and the host waits only at a run's ends.
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

BATCH = 64
# Low, so that no side diverges on random labels.
LEARNING_RATE = 0.001
MOMENTUM = 0.5
WARMUP_STEPS = 3


def replayed(step: Callable[[], None]) -> Callable[[], None]:
    """Captures `step` as a graph. Steps on a side stream first compile and choose algorithms."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARMUP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


class Peer:
    """Trains `model` on uint8 images, whose number is a multiple of the batch size.

    With a `compile_mode`, torch.compile makes the kernels from the gathering to the loss, and their
    backward pass. The mode must not capture graphs itself: those would leave out the optimizer.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        device: str,
        precision: str,
        compile_mode: str | None = None,
    ) -> None:
        torch.backends.cudnn.benchmark = True
        tensor_cores, bf16 = precision != "fp32", precision == "bf16"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tensor_cores
        pixels = (images.to(device).permute(0, 2, 3, 1) / 255).contiguous()
        pixels = pixels.to(torch.bfloat16 if bf16 else torch.float32)
        labels = labels.to(device)
        model.to(device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)
        self._examples = len(labels)
        self._rows = torch.arange(BATCH, device=device)

        def loss_of(rows: Tensor) -> Tensor:
            with torch.autocast(device, torch.bfloat16, enabled=bf16, cache_enabled=False):
                outputs = model(pixels.index_select(0, rows).permute(0, 3, 1, 2))
                return nn.functional.cross_entropy(outputs, labels.index_select(0, rows))

        forward = loss_of
        if compile_mode:
            forward = torch.compile(loss_of, fullgraph=True, dynamic=False, mode=compile_mode)

        def step() -> None:
            # Without gradients to add to, the captured backward pass writes them in place.
            optimizer.zero_grad(set_to_none=True)
            loss = forward(self._rows)
            loss.backward()
            optimizer.step()
            self._loss = loss.detach()

        # A graph keeps no tensor alive. This holds the model, the data and the optimizer's state.
        self._plain_step = step
        self._step = replayed(step) if device == "cuda" else step

    def speed(self, epochs: int) -> float:
        """Returns examples a second, after the first epoch."""
        self._train(1)
        started = time.monotonic()
        self._train(epochs - 1)
        return (epochs - 1) * self._examples / (time.monotonic() - started)

    def _train(self, epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(self._examples, device=self._rows.device).split(BATCH):
                self._rows.copy_(rows)
                self._step()
        if not math.isfinite(self._loss.item()):  # Waits for the device.
            raise FloatingPointError("PyTorch's loss is not finite")
