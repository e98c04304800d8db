"""Defended answers, against the undefended tower in the inference runtimes that a server might use instead."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.defences.disco import Disco
from clip_disco.hardware import resolve_precision
from races.adapters import build
from races.steps import random_batch
from races.timing import DEVICE, Line, Options, compared, race

LEAST_COSINE = 0.99  # between a runtime's float embeddings and torch's
INT8 = "ONNX Runtime, int8"


def against_runtimes(options: Options) -> Iterator[Line]:
    """The runtimes get normalised pixels and give an embedding. Our time also covers the view and the head."""
    particles, recipe = build(options, None, is_hardened=True)
    ours = Disco.of(particles, recipe.router).variant(None, resolve_precision("auto", DEVICE))
    visual = particles.tower.visual
    for size in (1, 32):
        images, _ = random_batch(particles, size)
        normalised = (images - particles.mean) / particles.std
        with TemporaryDirectory() as folder, torch.no_grad():
            peers, expected = _runtimes(visual, normalised, Path(folder)), visual(normalised)
            for name, peer in peers.items():
                if name != INT8 and F.cosine_similarity(torch.tensor(peer()), expected).min() < LEAST_COSINE:
                    raise RuntimeError(f"{name} disagrees with torch by more than rounding")
            seconds = race({"ours": partial(ours, images)} | peers, options.rounds)
        for name in peers:
            yield compared(f"Defended answers, batch {size}", seconds["ours"], name, seconds[name], size)


def _runtimes(visual: nn.Module, normalised: Tensor, folder: Path) -> dict[str, Callable[[], Any]]:
    """Each gets a graph for this very batch size, which is its fastest."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing OpenVINO reports to Intel
    import onnxruntime
    import openvino
    from onnxruntime.quantization import quantize_dynamic

    exact, rounded, threads = folder / "tower.onnx", folder / "int8.onnx", torch.get_num_threads()
    torch.backends.mha.set_fastpath_enabled(False)  # ONNX has no such operator
    torch.onnx.export(visual, (normalised,), exact, input_names=["pixels"], dynamo=False)
    quantize_dynamic(exact, rounded, op_types_to_quantize=["MatMul"])
    settings, pixels = onnxruntime.SessionOptions(), {"pixels": normalised.numpy()}
    settings.intra_op_num_threads = threads
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next side

    def in_onnx_runtime(path: Path) -> Callable[[], Any]:
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        return lambda: session.run(None, pixels)[0]

    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(exact, "CPU", hints)
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return {
        f"OpenVINO, {precision}": lambda: compiled(pixels, share_inputs=True)[0],
        "ONNX Runtime, fp32": in_onnx_runtime(exact),
        INT8: in_onnx_runtime(rounded),
    }
