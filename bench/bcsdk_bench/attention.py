"""The latency that attention adds to each compiled backbone: `python -m bcsdk_bench.attention`."""

import functools
from collections.abc import Iterator, Sequence

import torch

from bcsdk.engines.base import RuntimeOptions
from bcsdk.reporting.text import align_columns
from bcsdk_bench.measurement.timing import format_seconds, time_calls
from bcsdk_export.networks.attention import AttentionConfig, add_attention
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.onnx_export import to_onnx
from bcsdk_export.recipes.attention_ensemble.recipe import Config

_DURATION_SECONDS = 2.0


def _export_graph(backbone_name: str, attention: AttentionConfig, input_size: int) -> bytes:
    backbone = load_backbone(backbone_name, pretrained=False)
    network = ImageClassifier(backbone, 4, neck=add_attention(backbone, attention))
    # New gates and residual branches are initialized to zero, and an engine may remove such layers.
    for parameter in network.parameters():
        parameter.detach().add_(0.01 * torch.randn_like(parameter))
    return to_onnx(network, (input_size, input_size, 3))


def measure_attention(backbone_names: Sequence[str], input_size: int) -> Iterator[list[str]]:
    """Yield a table row for each backbone and engine, with one thread and one image."""
    configs = AttentionConfig(msca=False, sma=False, hda=False), AttentionConfig()
    for name in backbone_names:
        graphs = [_export_graph(name, config, input_size) for config in configs]
        for engine in ("onnxruntime", "openvino"):
            sessions = map(RuntimeOptions(1, engine).open_session, graphs)
            calls = (functools.partial(each.run, each.create_sample(1)) for each in sessions)
            base, attention = time_calls(dict(enumerate(calls)), _DURATION_SECONDS).values()
            durations = map(format_seconds, (base, attention))
            yield [name, engine, *durations, f"{attention / base - 1:.1%}"]


if __name__ == "__main__":
    rows = measure_attention(Config().backbones, Config().preparation.size)
    print(align_columns([["backbone", "engine", "no attention", "with attention", "added"], *rows]))
