"""Run GPU work again from a CUDA graph. Launching small kernels one by one takes far longer than they run."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

EAGER_RUNS = 2  # they warm cuDNN up, and spare work that is seldom repeated its recording
STREAMS = 8
_ONE_THREAD = threading.RLock()  # all recordings use the same streams


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CudaGraphs:
    """A function must launch the same kernels whenever its key and shapes are the same, and never wait for the GPU.

    It may draw from `generator`. Each call takes effect exactly once, so it may also update weights.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device)
        self._thread = threading.local()  # each has its own cuDNN and cuBLAS handles, which a recording cannot create
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._finished = torch.cuda.Event()  # the graphs share their memory, so callers' streams take turns

    def __call__(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor, seed: int = 0) -> Tensor:
        key = (key, torch.is_inference_mode_enabled(), *((tensor.shape, tensor.dtype) for tensor in inputs))
        with _ONE_THREAD, torch.cuda.device(self.device):
            self.generator.manual_seed(seed)
            if key not in self._recordings:
                runs = vars(self._thread).setdefault("runs", Counter())
                runs[key] += 1
                if runs[key] <= EAGER_RUNS:
                    return function(*(tensor.to(self.device) for tensor in inputs))
                self._recordings[key] = self._record(function, inputs)
            recording = self._recordings[key]
            self._finished.wait()
            for recorded, tensor in zip(recording.inputs, inputs, strict=True):
                recorded.copy_(tensor, non_blocking=True)
            recording.graph.replay()
            output = recording.output.clone()
            self._finished.record()
            return output

    def _record(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Recording:
        graph, recorded = torch.cuda.CUDAGraph(), [tensor.to(self.device, copy=True) for tensor in inputs]
        if torch.__version__ < "2.14":  # newer ones find it themselves
            graph.register_generator_state(self.generator)
        with torch.cuda.graph(graph, self._pool, _streams(self.device)[0], capture_error_mode="thread_local"):
            return _Recording(graph, recorded, function(*recorded))


def side_by_side(tasks: Sequence[Callable[[], Tensor]], device: torch.device) -> list[Tensor]:
    """Each task's result. In a recording they run on several streams, as one small network cannot fill a GPU."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return [task() for task in tasks]
    main, streams, results = torch.cuda.current_stream(), _streams(device)[1 : len(tasks) + 1], []
    for stream in streams:
        stream.wait_stream(main)
    for index, task in enumerate(tasks):
        with torch.cuda.stream(streams[index % len(streams)]):
            results.append(task())
    for stream in streams:
        main.wait_stream(stream)
    return results


def padded_size(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: batches of any size then need few graphs."""
    step = 2 ** max(0, size.bit_length() - 2)
    return -(-size // step) * step


def padded(values: Tensor, dim: int = 0) -> Tensor:
    """With its first entries repeated at the end."""
    extra = padded_size(values.shape[dim]) - values.shape[dim]
    return torch.cat([values, values.narrow(dim, 0, extra)], dim) if extra else values


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """The one that records, and those that it forks."""
    return [torch.cuda.Stream(device) for _ in range(1 + STREAMS)]
