"""CUDA streams and graphs. The networks are so small that a GPU otherwise waits for Python to launch kernels."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

_GPU_LOCK = threading.RLock()


def lock_gpu(device: str) -> AbstractContextManager[Any]:
    """Return a context that one thread at a time may enter, unless `device` is the CPU.

    Capturing a CUDA graph and setting cuDNN's flags both change state that all threads share.
    """
    return nullcontext() if device == "cpu" else _GPU_LOCK


@contextmanager
def disable_tf32(device: str) -> Iterator[None]:
    """Disable TF32 on `device`. By default cuDNN rounds to 10 bits, and a risk differs from the CPU's by up to 1%."""
    with lock_gpu(device), nullcontext() if device == "cpu" else torch.backends.cudnn.flags(True, allow_tf32=False):
        yield


def copy_to_device(array: np.ndarray, device: str | torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor if torch.device(device).type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class CudaGraphRunner:
    """Gives one training run a CUDA stream, and replays its step from a CUDA graph. On a CPU it calls the step."""

    def __init__(self, device: str | torch.device) -> None:
        self.is_gpu = torch.device(device).type == "cuda"
        self.generator = torch.Generator(device)
        """The only source of random numbers that a step may use."""
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor]] | None] = {}
        if self.is_gpu:
            self._stream, self._memory_pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def select_stream(self) -> AbstractContextManager[Any]:
        """Return the context in which all work on the run's tensors must be queued."""
        return torch.cuda.stream(self._stream) if self.is_gpu else nullcontext()

    def wait_for_current_stream(self) -> None:
        if self.is_gpu:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    def sync_stream(self) -> None:
        if self.is_gpu:
            self._stream.synchronize()

    def run(self, step: Callable[..., None], *inputs: Tensor) -> None:
        """Call `step(*inputs)`. It must write only into tensors that outlive it, and read no value on the host."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if not self.is_gpu:
            return step(*inputs)
        if shapes not in self._graphs:
            self._graphs[shapes] = None
            return step(*inputs)  # an eager call first allocates the state that a capture cannot
        graph, buffers = self._graphs[shapes] = self._graphs[shapes] or self._capture_graph(step, inputs)
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()

    def _capture_graph(
        self, step: Callable[..., None], inputs: tuple[Tensor, ...]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        graph, buffers = torch.cuda.CUDAGraph(), [torch.empty_like(tensor) for tensor in inputs]
        if torch.__version__ < "2.16":  # later releases register it themselves
            graph.register_generator_state(self.generator)
        graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")  # other threads may use the GPU
        try:
            step(*buffers)
        finally:
            graph.capture_end()
        return graph, buffers


def draw_dropout_mask(
    shape: tuple[int, ...], probability: float, generator: torch.Generator | None, device: torch.device | None = None
) -> Tensor:
    """Return a mask that zeroes each element with `probability`, to 16 bits, and preserves the expected value."""
    # A CPU takes far longer to generate a random number than to use it, so each 64 bits serve four elements.
    count, dropped_count = math.prod(shape), min(round(probability * 2**16), 2**16 - 1)
    bits = torch.empty(-(-count // 4), dtype=torch.int64, device=generator.device if generator else device)
    draws = bits.random_(-(2**63), None, generator=generator).view(torch.int16)[:count].view(shape)
    return draws.float().ge_(dropped_count - 2**15).mul_(2**16 / (2**16 - dropped_count))


class Dropout(torch.nn.Module):
    """Dropout with an explicit generator. PyTorch's uses the global one, for which concurrent runs would race."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability
        self.generator: torch.Generator | None = None

    def forward(self, units: Tensor) -> Tensor:
        if not (self.training and self.probability):
            return units
        return units * draw_dropout_mask(units.shape, self.probability, self.generator, units.device)

    @classmethod
    def set_generator(cls, network: torch.nn.Module, generator: torch.Generator) -> None:
        for module in network.modules():
            if isinstance(module, cls):
                module.generator = generator
