"""`inference.tiling` in ONNX: a loop that runs a detector's graph on each window of an image.

It is in ONNX's text format, since PyTorch's exporter cannot trace a loop of variable length.
"""

from collections.abc import Sequence

import onnx

from fsdet.inference.tiling import (
    BORDER_FRACTION,
    MAX_UNTILED_RATIO,
    MIN_EXTENT_FRACTION,
    OVERLAP,
    SCALE_FACTOR,
)

MAX_IMAGE_SIDE = 2**20  # the graph has the tile sizes for an image up to this
DETECTOR_PREFIX = "window_"

# A row of `windows` is x1, y1, x2, y2, the minimum extent of its boxes, and its classes' tile size.
# These nodes give the rows of the tiles of `side`, or none if the image is too small for them.
TILE_ROWS = """
    side_{key} = Constant<value = double[1] {{{side}}}>()
    stride_{key} = Constant<value = double[1] {{{stride}}}>()
    max_untiled_{key} = Constant<value = double[1] {{{max_untiled}}}>()
    suffix_{key} = Constant<value = double[1, 2] {{{min_extent}, {tile}}}>()
    is_tiled_{key} = Greater(long_side, max_untiled_{key})
    factor_{key} = Cast<to = 11>(is_tiled_{key})
    used_side_{key} = Mul(factor_{key}, side_{key})
    excess_{key} = Sub(size, side_{key})
    max_starts_{key} = Max(excess_{key}, zero)
    exact_steps_{key} = Div(max_starts_{key}, stride_{key})
    steps_{key} = Ceil(exact_steps_{key})
    divisors_{key} = Max(steps_{key}, one)
    strides_{key} = Div(max_starts_{key}, divisors_{key})
    counts_{key} = Add(steps_{key}, one)
    column_count_{key}, row_count_{key} = Split<num_outputs = 2>(counts_{key})
    grid_count_{key} = Mul(column_count_{key}, row_count_{key})
    count_{key} = Mul(grid_count_{key}, factor_{key})
    scalar_count_{key} = Squeeze(count_{key})
    flat_indices_{key} = Range(zero, scalar_count_{key}, one)
    indices_{key} = Unsqueeze(flat_indices_{key}, axis1)
    columns_{key} = Mod<fmod = 1>(indices_{key}, column_count_{key})
    exact_rows_{key} = Div(indices_{key}, column_count_{key})
    rows_{key} = Floor(exact_rows_{key})
    cells_{key} = Concat<axis = 1>(columns_{key}, rows_{key})
    exact_starts_{key} = Mul(cells_{key}, strides_{key})
    starts_{key} = Round(exact_starts_{key})
    free_ends_{key} = Add(starts_{key}, side_{key})
    ends_{key} = Min(free_ends_{key}, size)
    shape_{key} = Shape(cells_{key})
    suffixes_{key} = Expand(suffix_{key}, shape_{key})
    windows_{key} = Concat<axis = 1>(starts_{key}, ends_{key}, suffixes_{key})
"""
IMAGE_ROW = """
    tile_{tile} = Constant<value = double[1] {{{tile}}}>()
    largest_side_{tile} = Max({used_sides})
    min_extent_{tile} = Mul(largest_side_{tile}, min_extent_fraction)
    flat_window_{tile} = Concat<axis = 0>(image_window, min_extent_{tile}, tile_{tile})
    windows_{tile} = Unsqueeze(flat_window_{tile}, axis0)
"""
# The loop's `Detect` is a placeholder for the nodes of the detector.
TILING_GRAPH = """
tiling (uint8[height, width, 3] picture) => (float[N, 4] boxes, float[N] scores, int64[N] labels)
<
    double zero = {{0}}, double one = {{1}}, double[2] origin = {{0, 0}},
    double min_extent_fraction = {{{min_extent_fraction}}}, float border = {{{border}}},
    float[{class_count}] class_tiles = {{{class_tiles}}}, float[1] nms_iou = {{{nms_iou}}},
    int64[1] axis0 = {{0}}, int64[1] axis1 = {{1}}, int64[2] axes01 = {{0, 1}},
    int64[2] xy_axes = {{1, 0}}, int64[3] row_parts = {{4, 1, 1}}, int64 box_column = {{2}},
    int64[1] max_box_count = {{2147483647}}, float[0, 4] no_boxes = {{}}, float[0] no_scores = {{}},
    int64[0] no_labels = {{}}
> {{
    shape = Shape<end = 2>(picture)
    integer_size = Gather(shape, xy_axes)
    size = Cast<to = 11>(integer_size)
    long_side = ReduceMax(size)
    image_window = Concat<axis = 0>(origin, size)
    image_edges = Cast<to = 1>(image_window)
    {window_rows}
    double_windows = Concat<axis = 0>({window_names})
    windows = Cast<to = 1>(double_windows)
    window_counts = Shape<end = 1>(windows)
    window_count = Squeeze(window_counts)
    all_boxes, all_scores, all_labels = Loop<
        body = run_window (
            int64 index, bool condition, float[A, 4] old_boxes, float[A] old_scores,
            int64[A] old_labels
        ) => (
            bool new_condition, float[B, 4] new_boxes, float[B] new_scores, int64[B] new_labels
        ) {{
            new_condition = Identity(condition)
            row = Gather(windows, index)
            edges, min_extent, tile = Split(row, row_parts)
            start, end = Split<num_outputs = 2>(edges)
            integer_start = Cast<to = 7>(start)
            integer_end = Cast<to = 7>(end)
            window_picture = Slice(picture, integer_start, integer_end, xy_axes)
            window_boxes, window_scores, window_labels = Detect(window_picture)
            offset = Concat<axis = 0>(start, start)
            moved_boxes = Add(window_boxes, offset)

            lengths = Sub(end, start)
            side = ReduceMax(lengths)
            margin = Mul(side, border)
            differences = Sub(moved_boxes, edges)
            distances = Abs(differences)
            is_clear = GreaterOrEqual(distances, margin)
            is_image_edge = Equal(edges, image_edges)
            is_whole_edge = Or(is_clear, is_image_edge)
            edge_flags = Cast<to = 1>(is_whole_edge)
            box_flags = ReduceMin<keepdims = 0>(edge_flags, axis1)
            is_whole = Cast<to = 9>(box_flags)
            top_left, bottom_right = Split<axis = 1, num_outputs = 2>(moved_boxes)
            box_sizes = Sub(bottom_right, top_left)
            extents = ReduceMax<keepdims = 0>(box_sizes, axis1)
            is_large = GreaterOrEqual(extents, min_extent)
            label_tiles = Gather(class_tiles, window_labels)
            is_of_tile = Equal(label_tiles, tile)
            is_usable = And(is_whole, is_large)
            keep_mask = And(is_usable, is_of_tile)

            kept_boxes = Compress<axis = 0>(moved_boxes, keep_mask)
            kept_scores = Compress<axis = 0>(window_scores, keep_mask)
            kept_labels = Compress<axis = 0>(window_labels, keep_mask)
            new_boxes = Concat<axis = 0>(old_boxes, kept_boxes)
            new_scores = Concat<axis = 0>(old_scores, kept_scores)
            new_labels = Concat<axis = 0>(old_labels, kept_labels)
        }}
    >(window_count, , no_boxes, no_scores, no_labels)

    float_labels = Cast<to = 1>(all_labels)
    label_column = Unsqueeze(float_labels, axis1)
    class_stride = Cast<to = 1>(long_side)
    class_offsets = Mul(label_column, class_stride)
    separated_boxes = Add(all_boxes, class_offsets)
    nms_boxes = Unsqueeze(separated_boxes, axis0)
    nms_scores = Unsqueeze(all_scores, axes01)
    selected = NonMaxSuppression(nms_boxes, nms_scores, max_box_count, nms_iou)
    kept_indices = Gather<axis = 1>(selected, box_column)
    boxes = Gather(all_boxes, kept_indices)
    scores = Gather(all_scores, kept_indices)
    labels = Gather(all_labels, kept_indices)
}}
"""


def _format_window_rows(tiles: Sequence[int]) -> tuple[str, list[str]]:
    """Return the nodes of the windows for each of `tiles`, and the names of their outputs."""
    nodes, names = [], []
    for tile in tiles:
        side, smaller_side, used_sides = tile, 0, ["origin_length"]
        while 0 < side < MAX_IMAGE_SIDE:
            key = f"{tile}_{side}"
            values = {
                "stride": side * (1 - OVERLAP),
                "max_untiled": side * MAX_UNTILED_RATIO,
                "min_extent": smaller_side * MIN_EXTENT_FRACTION,
            }
            nodes.append(TILE_ROWS.format(key=key, side=side, tile=tile, **values))
            names.append(f"windows_{key}")
            used_sides.append(f"used_side_{key}")
            smaller_side, side = side, side * SCALE_FACTOR
        nodes.append(IMAGE_ROW.format(tile=tile, used_sides=", ".join(used_sides)))
        names.append(f"windows_{tile}")
    return "".join(["origin_length = Unsqueeze(zero, axis0)", *nodes]), names


def add_tiling(
    detector: onnx.ModelProto, class_tiles: Sequence[int], nms_threshold: float
) -> onnx.ModelProto:
    """Return `detector` with tiling, and the same input and outputs.

    `class_tiles` has each class's tile size, or 0. `nms_threshold` merges the windows' boxes.
    """
    window_rows, window_names = _format_window_rows(sorted(set(class_tiles)))
    text = TILING_GRAPH.format(
        window_rows=window_rows,
        window_names=", ".join(window_names),
        class_count=len(class_tiles),
        class_tiles=", ".join(map(str, class_tiles)),
        min_extent_fraction=MIN_EXTENT_FRACTION,
        border=BORDER_FRACTION,
        nms_iou=nms_threshold,
    )
    graph = onnx.parser.parse_graph(text)
    inner = onnx.compose.add_prefix_graph(detector.graph, DETECTOR_PREFIX)
    (loop,) = (node for node in graph.node if node.op_type == "Loop")
    body = loop.attribute[0].g
    nodes: list[onnx.NodeProto] = []
    for node in body.node:
        nodes += inner.node if node.op_type == "Detect" else [node]
    body.CopyFrom(onnx.helper.make_graph(nodes, body.name, body.input, body.output))
    body.initializer.extend(inner.initializer)
    return onnx.helper.make_model(
        graph,
        ir_version=detector.ir_version,
        opset_imports=detector.opset_import,
        functions=detector.functions,
    )
