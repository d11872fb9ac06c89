"""Exporting a model as one ONNX graph, from an image of any size to its detections."""

import json
import operator
import warnings
from pathlib import Path
from typing import Any

import onnx
import onnxscript
import torch

from fsdet.data.transforms import Augmentation, compute_size_at_perimeter
from fsdet.engine.runtime import Runtime
from fsdet.inference.detector import Detector
from fsdet.interop.onnx_tiling import add_tiling
from fsdet.modeling.interfaces import DetectionModel
from fsdet.ops.conv_bn import fuse_conv_bn
from fsdet.utils.formats import add_header
from fsdet.utils.io import write_atomically

OPSET = 18
OUTPUT_NAMES = ["boxes", "scores", "labels"]
EXAMPLE_SIZE = 640, 480  # the width and height of the image that is traced

# `Augmentation.sample_transform` and Pillow's resizing, which rounds after each of its two passes.
# It is written in ONNX's text format, since PyTorch's exporter cannot derive a size from another.
# Each of the two size rules maps `lengths`, the height and width, to `new_shape`.
SHORT_SIDE_RULE = """
    short_side = Constant<value = double[1] {{{short_side}}}>()
    long_side = Constant<value = double[1] {{{long_side}}}>()
    min_side = Constant<value = int64[1] {{{min_side}}}>()
    min_length = ReduceMin(lengths)
    max_length = ReduceMax(lengths)
    short_scale = Div(short_side, min_length)
    long_scale = Div(long_side, max_length)
    scale = Min(short_scale, long_scale)
    scaled_lengths = Mul(lengths, scale)
    offset_lengths = Add(scaled_lengths, half_double)
    rounded_lengths = Cast<to = 7>(offset_lengths)
    new_shape = Max(rounded_lengths, min_side)
"""
PERIMETER_RULE = """
    perimeter = Constant<value = double[1] {{{perimeter}}}>()
    min_width = Constant<value = double[1] {{{min_width}}}>()
    max_width = Constant<value = double[1] {{{max_width}}}>()
    step = Constant<value = double[1] {{{step}}}>()
    step_count = Div(perimeter, step)
    old_width = Gather(lengths, one)
    length_sum = ReduceSum(lengths)
    weighted_width = Mul(step_count, old_width)
    exact_count = Div(weighted_width, length_sum)
    offset_count = Add(exact_count, half_double)
    column_count = Floor(offset_count)
    free_width = Mul(column_count, step)
    wide_enough = Max(free_width, min_width)
    limited_width = Min(wide_enough, max_width)
    limited_height = Sub(perimeter, limited_width)
    new_lengths = Concat<axis = 0>(limited_height, limited_width)
    new_shape = Cast<to = 7>(new_lengths)
"""
RESIZE_GRAPH = """
resizing (uint8[height, width, 3] picture)
    => (uint8[resized_height, resized_width, 3] image, int64[1, 2] original_size)
<
    int64[1, 2] swap_indices = {{1, 0}},
    double[1] half_double = {{0.5}}, float[1] half_float = {{0.5}},
    int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}}
> {{
    shape = Shape<end = 2>(picture)
    original_size = Gather(shape, swap_indices)
    lengths = Cast<to = 11>(shape)
    {size_rule}
    old_height = Gather(shape, zero)
    new_width = Gather(new_shape, one)
    x_shape = Concat<axis = 0>(one, three, old_height, new_width)
    xy_shape = Concat<axis = 0>(one, three, new_shape)
    hwc = Cast<to = 1>(picture)
    chw = Transpose<perm = [2, 0, 1]>(hwc)
    nchw = Unsqueeze(chw, zero)
    x_resized = Resize<mode = "linear", antialias = 1, exclude_outside = 1>(nchw, , , x_shape)
    x_offset = Add(x_resized, half_float)
    x_round = Floor(x_offset)
    xy_resized = Resize<mode = "linear", antialias = 1, exclude_outside = 1>(x_round, , , xy_shape)
    xy_offset = Add(xy_resized, half_float)
    xy_round = Cast<to = 2>(xy_offset)
    resized_chw = Squeeze(xy_round, zero)
    image = Transpose<perm = [1, 2, 0]>(resized_chw)
}}
"""


def _translate_stable_sort(
    values: Any, stable: bool = True, dim: int = -1, descending: bool = False
) -> Any:
    """Translate `aten.sort.stable` to TopK, which puts the lower index first among equal values."""
    operators: Any = onnxscript.opset18
    axis = dim % len(values.shape)
    length = operators.Shape(values, start=axis, end=axis + 1)
    floats = operators.Cast(values, to=onnx.TensorProto.FLOAT)
    sorted_values, indices = operators.TopK(floats, length, axis=axis, largest=descending)
    return operators.CastLike(sorted_values, values), indices


def _translate_size_comparison(size: Any, bound: Any) -> Any:
    """Translate `size <= bound`. PyTorch 2.10 emits unused comparisons with bounds beyond int64."""
    operators: Any = onnxscript.opset18
    if isinstance(bound, int):
        bound = min(bound, torch.iinfo(torch.int64).max)
    return operators.LessOrEqual(size, bound)


def _format_size_rule(augmentation: Augmentation) -> str:
    short_side, step = augmentation.short_sides[0], augmentation.perimeter_step
    if step is None:
        min_side = short_side if augmentation.square else 1
        return SHORT_SIDE_RULE.format(
            short_side=short_side, long_side=augmentation.long_side, min_side=min_side
        )
    max_width, min_width = compute_size_at_perimeter(1, 0, short_side, step)
    return PERIMETER_RULE.format(
        perimeter=max_width + min_width, min_width=min_width, max_width=max_width, step=step
    )


def _build_resize_graph(augmentation: Augmentation, ir_version: int) -> onnx.ModelProto:
    body = RESIZE_GRAPH.format(size_rule=_format_size_rule(augmentation))
    header = f'<ir_version: {ir_version}, opset_import: ["": {OPSET}]>'
    graph = onnx.parser.parse_model(header + body)
    return onnx.compose.add_prefix(graph, "resizing_", rename_inputs=False)


def _remove_debug_metadata(message: Any) -> None:
    """Clear the exporter's metadata throughout an ONNX `message`, since it holds local paths."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _remove_debug_metadata(child)


def _trace_detector(detector: Detector, threshold: float | None) -> onnx.ModelProto:
    """Return the graph from resized `pixels` [H, W, 3] and the `original` size [1, 2]."""
    model = detector.model
    augmentation = model.test_transform
    fuse_conv_bn(model, torch.float32)
    thresholds = list(detector.get_thresholds(threshold).values())
    module = model.build_export_module(detector.get_min_score(threshold), thresholds)
    width, height = augmentation.sample_transform(*EXAMPLE_SIZE, seed=0).size
    example_inputs = torch.zeros(height, width, 3, dtype=torch.uint8), torch.tensor([EXAMPLE_SIZE])
    dynamic_axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            example_inputs,
            dynamo=True,
            dynamic_shapes=None if augmentation.square else (dynamic_axes, None),
            input_names=["pixels", "original"],
            output_names=OUTPUT_NAMES,
            opset_version=OPSET,
            custom_translation_table={
                torch.ops.aten.sort.stable: _translate_stable_sort,
                operator.le: _translate_size_comparison,
            },
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def export_to_onnx(
    model: DetectionModel, path: Path, threshold: float | None, tile: int | None
) -> None:
    """Write `model` to `path` as a graph in fp32, without calibration.

    The graph maps the RGB image `picture` [H, W, 3] in uint8 to `boxes` [N, 4], `scores` [N] and
    `labels` [N]. `threshold` and `tile` override the model's score thresholds and tile sizes.
    `model` is modified in place, and must not be used afterwards.
    """
    runtime = Runtime(torch.device("cpu"), "fp32", "standard")
    detector = Detector(runtime.prepare(model).eval().requires_grad_(False), runtime)
    detector.check_options(threshold, tile)
    detector_graph = _trace_detector(detector, threshold)
    merged = onnx.compose.merge_models(
        _build_resize_graph(model.test_transform, detector_graph.ir_version),
        detector_graph,
        [("resizing_image", "pixels"), ("resizing_original_size", "original")],
    )
    _remove_debug_metadata(merged)
    class_tiles = list(detector.get_tile_sizes(tile).values())
    if any(class_tiles):
        merged = add_tiling(merged, class_tiles, model.architecture.nms_threshold)
    description = add_header("export", {"classes": list(model.classes)})
    onnx.helper.set_model_props(merged, {"fsdet": json.dumps(description)})
    with write_atomically(path) as temporary:
        temporary.write_bytes(merged.SerializeToString())
