import pytest
import torch
from alternatives import SamplingROIPooler
from hypothesis import given, strategies
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torchvision import ops

from fsdet.ops.conv_bn import ConvBN, cache_fused_weights, fuse_conv_bn
from fsdet.ops.cpu.attention import compute_attention
from fsdet.ops.cpu.sparse_roi_align import SparseROIPooler
from fsdet.ops.cpu.spectral_convolution import MAX_GRID_SIZE, compute_spectrum, convolve_spectral
from fsdet.ops.roi_align import ROIPooler
from fsdet.structures.image_list import ImageList
from helpers import draw_box_lists

IMAGE_SIZES = strategies.tuples(strategies.integers(1, 200), strategies.integers(1, 200))


@pytest.mark.parametrize("pooler_class", [ROIPooler, SparseROIPooler, SamplingROIPooler])
@given(
    strategies.lists(IMAGE_SIZES, min_size=1, max_size=3),
    draw_box_lists(1),
    strategies.sampled_from([1, 6, 7, 14]),
    strategies.sampled_from([1, 2]),
)
def test_pooling_a_padded_batch_matches_torchvision_on_each_image(
    pooler_class, sizes, boxes, output_size, bin_step
):
    images = ImageList.from_images([Image.new("RGB", size) for size in sizes])
    shape = (len(sizes), 3, images.tensor.shape[1] // 16, images.tensor.shape[2] // 16)
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    # Scaled to each image, with one box that reaches its far corner.
    boxes = torch.tensor([*boxes, [170, 170, 200, 200]]) / 200 * images.sizes.repeat(1, 2)[:, None]
    pooled = pooler_class(output_size, 16, bin_step)(features, boxes, images)
    expected = torch.cat(
        [
            ops.roi_align(feature_map, [image_boxes], output_size, 1 / 16, aligned=True)
            for feature_map, image_boxes in zip(
                images.unpad_features(features, 16), boxes, strict=True
            )
        ]
    )[..., ::bin_step, ::bin_step]
    assert_close(pooled, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(out.square().mean(), features) for out in (pooled, expected)]
    assert_close(*gradients, atol=1e-4, rtol=0)


def test_fused_layers_match_a_convolution_followed_by_its_normalization():
    torch.manual_seed(0)
    shapes = [(3, 4, 3, 2), (4, 4, 1), (4, 6, 1), (6, 4, 3), (4, 5, 1)]
    layers = nn.Sequential(*(ConvBN(*shape) for shape in shapes)).double()
    for tensor in layers.state_dict().values():
        tensor.uniform_(0.2, 1)
    layers[1].requires_grad_(False)
    expected = inputs = torch.randn(2, 3, 9, 8).double()
    for layer in layers:
        padding = layer.kernel_size // 2
        expected = layer.norm(
            functional.conv2d(expected, layer.weight, None, layer.stride, padding)
        )
    with cache_fused_weights(layers, torch.float64):
        outputs = layers(inputs)
    assert_close(outputs, expected)
    trained = [layer.weight for layer in layers if layer.weight.requires_grad]
    assert_close(*(torch.autograd.grad(out.mean(), trained) for out in (outputs, expected)))
    assert all(layer.fused is None for layer in layers)
    fuse_conv_bn(layers, torch.float64)
    assert_close(layers(inputs), expected)


@given(strategies.integers(1, MAX_GRID_SIZE), strategies.integers(1, 2))
def test_spectral_convolution_matches_conv2d_within_tolerance(grid_size, stride):
    generator = torch.Generator().manual_seed(grid_size)
    rois, weight, bias = (
        torch.randn(shape, generator=generator).double()
        for shape in ((5, 32, grid_size, grid_size), (16, 32, 3, 3), (16,))
    )
    expected = functional.conv2d(rois.relu_(), weight, bias, stride, 1).permute(2, 3, 0, 1)
    for dtype, tolerance in ((torch.float64, 1e-12), (torch.float32, 2e-6), (torch.bfloat16, 1e-2)):
        grids = rois.permute(2, 3, 0, 1).to(dtype)
        spectrum = compute_spectrum(weight.to(dtype), grid_size)
        outputs = convolve_spectral(grids, spectrum, bias.to(dtype), stride)
        assert (outputs - expected).norm() < tolerance * expected.norm()


def test_attention_per_head_matches_pytorch():
    inputs = torch.randn(3, 2, 4, 10, 8, generator=torch.Generator().manual_seed(0)).double()
    assert_close(compute_attention(*inputs), functional.scaled_dot_product_attention(*inputs))
