"""A PCA of each backbone layer, so that a few high-variance channels do not dominate."""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_COMPONENTS = 192
KEY_CHANNELS = 64
APPEARANCE_CHANNELS = 32


def l2_normalize(vectors: Tensor) -> Tensor:
    """Scale `vectors` [..., C] to unit length. The default epsilon would be 0 in fp16."""
    return functional.normalize(vectors, dim=-1, eps=1e-4)


class FeatureProjection(nn.Module):
    """Projects `layer_count` layers of `channels` to keys and appearance features.

    Patches are compared by the dot product of their keys.
    """

    means: Tensor  # [L, C]
    axes: Tensor  # [L, A, C] the principal components
    variances: Tensor  # [L, A] along the axes, descending
    mean_variances: Tensor  # [L] over all C directions

    def __init__(self, layer_count: int, channels: int) -> None:
        super().__init__()
        component_count = min(MAX_COMPONENTS, channels)
        self.register_buffer("means", torch.zeros(layer_count, channels))
        self.register_buffer("axes", torch.eye(component_count, channels).repeat(layer_count, 1, 1))
        self.register_buffer("variances", torch.ones(layer_count, component_count))
        self.register_buffer("mean_variances", torch.ones(layer_count))
        # Keys start as the first axes, so that they work for any class before training.
        keys = torch.eye(KEY_CHANNELS, component_count).expand(layer_count, -1, -1)
        appearance = (
            torch.randn(layer_count, APPEARANCE_CHANNELS, component_count) / component_count**0.5
        )
        self.weights = nn.Parameter(torch.cat([keys, appearance], dim=1))

    @torch.no_grad()
    def fit_pca(self, patches: Tensor) -> None:
        """Fit each layer's PCA to `patches` [N, L × C]."""
        component_count = self.axes.shape[1]
        for layer, features in enumerate(self._split_layers(patches.cpu())):
            variances, axes = torch.linalg.eigh(features.double().T.cov(correction=0))
            axes = axes.T.flip(0)[:component_count]
            # An axis's sign is arbitrary, and would differ between machines.
            self.axes[layer] = axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()
            self.variances[layer] = variances.flip(0)[:component_count].clamp(min=1e-6)
            self.mean_variances[layer] = variances.mean().clamp(min=1e-6)
            self.means[layer] = features.double().mean(dim=0)

    def recenter(self, mean: Tensor) -> None:
        """Move the origin to a new domain's `mean` [L × C]. The trained weights need the axes."""
        self.means.copy_(torch.stack(self._split_layers(mean)))

    def forward(self, maps: Tensor) -> tuple[list[Tensor], Tensor]:
        """Map `maps` [B, H, W, L × C] to L keys [B, H, W, K] and appearance [B, H, W, 32 L]."""
        # Only the strongest axes are whitened, since the weak ones are mostly noise.
        scales = 1.4 * (self.variances + self.variances[:, KEY_CHANNELS // 2, None]).rsqrt()
        weights = (self.weights * scales[:, None]) @ self.axes
        # Without the flattening, a view into padded features is multiplied one row at a time.
        layer_maps = self._split_layers(maps.flatten(1, 2))
        dtype = maps.dtype
        projections = [
            functional.linear(features, weight.to(dtype), (-weight @ mean).to(dtype))
            for features, weight, mean in zip(layer_maps, weights, self.means, strict=True)
        ]
        projections = [torch.unflatten(layer, 1, maps.shape[1:3]) for layer in projections]
        appearance = torch.cat([layer[..., KEY_CHANNELS:] for layer in projections], dim=3)
        keys = [l2_normalize(layer[..., :KEY_CHANNELS]) for layer in projections]
        return keys, appearance

    def _split_layers(self, features: Tensor) -> tuple[Tensor, ...]:
        """Split the last L × C channels of `features` into L views. Any before them are pixels."""
        return features[..., -self.means.numel() :].chunk(len(self.means), dim=-1)

    def damp_principal_components(self, directions: Tensor) -> Tensor:
        """Return the last layer's `directions` [N, C] with the high-variance components damped."""
        damping = 1 - (self.variances[-1] / self.mean_variances[-1] + 1).rsqrt()
        return directions - (directions @ self.axes[-1].T * damping) @ self.axes[-1]
