"""VideoMAE (Tong et al., 2022, arXiv 2203.12602): a transformer and its masked pretraining."""

import torch
from torch import Tensor, nn

from fsdet.video.methods.layers import build_position_encoding, normalize_pixels

TUBELET_FRAMES = 2
TUBELET_SIZE = 16
TUBELET_VALUES = TUBELET_FRAMES * TUBELET_SIZE**2 * 3
CHANNELS_PER_HEAD = 64


def extract_tubelets(clips: Tensor) -> Tensor:
    """Split `clips` [B, T, S, S, 3] into tubelets [B, T / 2 × G², 2 × 16 × 16, 3]."""
    tubelets = clips.unflatten(3, (-1, TUBELET_SIZE)).unflatten(2, (-1, TUBELET_SIZE))
    tubelets = tubelets.unflatten(1, (-1, TUBELET_FRAMES)).permute(0, 1, 3, 5, 2, 4, 6, 7)
    return torch.flatten(tubelets, 4, 6).flatten(1, 3)


def sample_tube_mask(clips: Tensor, mask_ratio: float) -> tuple[Tensor, Tensor]:
    """Return the indices of the visible tubelets [B, V] and the masked ones [B, H] of `clips`.

    `mask_ratio` of the spatial locations are masked, the same ones at each time step.
    """
    location_count = (clips.shape[2] // TUBELET_SIZE) ** 2
    time_steps = torch.arange(clips.shape[1] // TUBELET_FRAMES)
    shuffled_locations = torch.rand(len(clips), 1, location_count).argsort(dim=2)
    indices = shuffled_locations + location_count * time_steps[:, None]
    masked_count = max(int(mask_ratio * location_count), 1)
    masked, visible = indices.to(clips.device).tensor_split([masked_count], dim=2)
    return visible.flatten(1), masked.flatten(1)


def _build_blocks(channels: int, layer_count: int) -> nn.Sequential:
    blocks = nn.Sequential()
    for _ in range(layer_count):
        block = nn.TransformerEncoderLayer(
            channels,
            nhead=max(channels // CHANNELS_PER_HEAD, 1),
            dim_feedforward=4 * channels,
            dropout=0,
            activation="gelu",
            layer_norm_eps=1e-6,
            batch_first=True,
            norm_first=True,
        )
        blocks.append(block)
    for layer in blocks.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return blocks


class Encoder(nn.Module):
    """A transformer over tubelets, with `layer_count` blocks of D = `channels`."""

    def __init__(self, channels: int, layer_count: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(TUBELET_VALUES, channels)
        self.blocks = _build_blocks(channels, layer_count)
        self.norm = nn.LayerNorm(channels, eps=1e-6)

    def encode_tubelets(self, clips: Tensor, visible: Tensor | None = None) -> Tensor:
        """Return the tokens [B, V, D] before `norm`, for the `visible` or all tubelets."""
        tubelets = extract_tubelets(clips)
        token_shape = (tubelets.shape[1], self.embedding.out_features)
        positions = build_position_encoding(tubelets.new_empty(token_shape))
        if visible is not None:
            tubelets = tubelets.take_along_dim(visible[..., None, None], 1)
            positions = positions[visible]
        embeddings = self.embedding(normalize_pixels(tubelets).flatten(2))
        tokens: Tensor = self.blocks(embeddings + positions)
        return tokens

    def forward(self, clips: Tensor) -> Tensor:
        """Map `clips` [B, T, S, S, 3] to features [B, D] in fp32."""
        features: Tensor = self.norm(self.encode_tubelets(clips).float().mean(dim=1))
        return features


class Decoder(nn.Module):
    """Reconstructs masked tubelets, with `layer_count` blocks of half the `encoder_channels`."""

    def __init__(self, encoder_channels: int, layer_count: int) -> None:
        super().__init__()
        channels = encoder_channels // 2
        self.narrowing = nn.Linear(encoder_channels, channels, bias=False)
        self.mask_token = nn.Parameter(0.02 * torch.randn(channels))
        self.blocks = _build_blocks(channels, layer_count)
        self.head = nn.Sequential(nn.LayerNorm(channels, 1e-6), nn.Linear(channels, TUBELET_VALUES))

    def forward(self, encoder: Encoder, clips: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """Return the mean squared error [B] on the `masked` tubelets, given the `visible` ones."""
        visible_tokens = self.narrowing(encoder.norm(encoder.encode_tubelets(clips, visible)))
        tokens = torch.cat([visible_tokens, self.mask_token.expand(*masked.shape, -1)], dim=1)
        positions = build_position_encoding(tokens)[torch.cat([visible, masked], dim=1)]
        tokens = self.blocks(tokens + positions)
        predictions: Tensor = self.head(tokens[:, visible.shape[1] :]).float()
        pixels = extract_tubelets(clips).take_along_dim(masked[..., None, None], 1) / 255
        std, mean = torch.std_mean(pixels, dim=2, keepdim=True)
        targets = ((pixels - mean) / (std + 1e-6)).flatten(2)
        return (predictions - targets).square().mean(dim=(1, 2))
