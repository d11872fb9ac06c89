"""Compares each method with a reference implementation of its equations, without batching."""

import math
from itertools import combinations, product

import pytest
import torch
from scipy.optimize import minimize
from torch import nn
from torch.nn import functional

from fsdet.data.sampler import SampleRequest
from fsdet.video.data.dataset import ClipDataset, ClipVerifier
from fsdet.video.data.train_splits import build_train_splits
from fsdet.video.methods import METHODS, videomae
from fsdet.video.methods.cdfsl_v import compute_consistency_weight
from fsdet.video.methods.layers import normalize_pixels
from fsdet.video.methods.logistic_regression import compute_logistic_logits
from fsdet.video.methods.method import split_episode
from fsdet.video.methods.molo import MoLoSettings, TrainingHeads
from fsdet.video.methods.trajectory import compute_movement, pool_foreground
from fsdet.video.stages import ClipBatch, EpisodeDataset, TrainDataset, load_batch
from video_helpers import build_tiny_model

WAYS, SHOTS, QUERIES = 3, 2, 2
QUERY_TARGETS = torch.arange(WAYS).repeat_interleave(QUERIES)
BASE_LABELS = torch.cat([torch.arange(WAYS).repeat_interleave(SHOTS), QUERY_TARGETS]) + 4


def create_random_clips(count=WAYS * (SHOTS + QUERIES), size=64):
    generator = torch.Generator().manual_seed(1)
    coarse = torch.randint(256, (count, 4, 4, 4, 3), generator=generator, dtype=torch.uint8)
    return coarse.repeat_interleave(size // 4, 2).repeat_interleave(size // 4, 3)


def build_model_and_episode(name, **overrides):
    """Return a tiny model of the method `name`, one episode's clips, and its training batch."""
    model = build_tiny_model(name, shots=SHOTS, size=64, **overrides)
    clips = create_random_clips()
    return (
        model,
        clips,
        ClipBatch(["episode"], clips[None], BASE_LABELS[None], None, SampleRequest(0)),
    )


def predict_episode(model, clips):
    return model(*split_episode(model.embed(clips), model.settings))


def split_by_class(items):
    """Return the support `items` of each class, and the query items."""
    supports = [items[index * SHOTS : (index + 1) * SHOTS] for index in range(WAYS)]
    return supports, items[WAYS * SHOTS :]


def compute_pairwise(score, queries, supports):
    """Return the matrix of `score` for each of `queries` and each of `supports`."""
    return torch.tensor(
        [[float(score(query, support)) for support in supports] for query in queries]
    )


def build_reference_encoding(length, channels, get_exponent):
    """Return a sinusoidal position encoding [length, channels]."""
    encoding = torch.empty(length, channels)
    for position, channel in product(range(length), range(channels)):
        angle = position / 10000 ** get_exponent(channel)
        encoding[position, channel] = math.cos(angle) if channel % 2 else math.sin(angle)
    return encoding


def assert_close(actual, expected):
    torch.testing.assert_close(actual.squeeze(), expected.squeeze(), rtol=1e-3, atol=1e-4)


def build_train_dataset(model, *base_directories, novel=None):
    bases = [ClipDataset(directory) for directory in base_directories]
    novel_set = ClipDataset(novel) if novel else None
    verifier = ClipVerifier(decode_all_images=False)
    splits = build_train_splits(bases, novel_set, verifier, needs_unlabelled=bool(novel))
    return TrainDataset(splits, model.transform, 0)


@torch.no_grad()
def test_protonet_matches_reference():
    model, clips, batch = build_model_and_episode("protonet")

    def score_query(query, support):
        return -(torch.dist(query, support.mean(dim=0)) ** 2)

    layers = torch.nn.Sequential(*model.backbone.children())
    feature_maps = [layers(normalize_pixels(clip).permute(0, 3, 1, 2)) for clip in clips]
    supports, queries = split_by_class(torch.stack(feature_maps).mean(dim=(1, 3, 4)))
    logits = compute_pairwise(score_query, queries, supports)
    assert_close(predict_episode(model, clips), logits)
    expected_loss = functional.cross_entropy(logits, QUERY_TARGETS)
    assert_close(model.compute_losses(batch)["episode"], expected_loss)


@torch.no_grad()
def test_strm_matches_reference():
    model, clips, batch = build_model_and_episode("strm")
    assert model.gamma == 0
    model.gamma.fill_(0.7)
    pair_count = 6

    def add_encoding(tokens):
        return tokens + 0.1 * build_reference_encoding(len(tokens), 64, lambda j: (j - j % 2) / 64)

    def embed_frame(feature_map):
        patches = add_encoding(nn.AdaptiveMaxPool2d(4)(feature_map).reshape(64, 16).T)
        queries, keys, values = model.patch_attention(patches).split(64, dim=1)
        patches = patches + 0.7 * (queries @ keys.T).softmax(dim=1) @ values
        return (patches + model.patch_mixer(patches)).mean(dim=0)

    def concatenate_pairs(frames):
        return torch.stack([torch.cat(pair) for pair in combinations(frames, 2)])

    def embed_clip(feature_maps):
        frames = torch.stack([embed_frame(feature_map) for feature_map in feature_maps])
        enriched = add_encoding(frames) + model.time_mixer(add_encoding(frames).T).T
        pairs = concatenate_pairs(add_encoding(enriched + model.channel_mixer(enriched)))
        return model.keys(pairs), model.values(pairs), model.auxiliary(concatenate_pairs(frames))

    def score_main(query, support):
        keys, values, _ = map(torch.cat, zip(*support, strict=True))
        total = 0
        for key, value, _ in zip(*query, strict=True):
            prototype = (keys @ key / 32**0.5).softmax(dim=0) @ values
            total += torch.dist(value, prototype) ** 2
        return -total / pair_count

    def score_auxiliary(query, support):
        support_pairs = [pair for _, _, pairs in support for pair in pairs]
        total = 0
        for query_pair in query[2]:
            total += min(torch.dist(query_pair, pair) for pair in support_pairs)
        return -total / pair_count

    supports, queries = split_by_class(list(map(embed_clip, model.compute_feature_maps(clips))))
    main_logits = compute_pairwise(score_main, queries, supports)
    auxiliary_logits = compute_pairwise(score_auxiliary, queries, supports)
    assert_close(predict_episode(model, clips), main_logits + 0.1 * auxiliary_logits)
    main_loss = functional.cross_entropy(main_logits, QUERY_TARGETS, reduction="sum")
    auxiliary_loss = functional.cross_entropy(auxiliary_logits, QUERY_TARGETS, reduction="sum")
    assert_close(sum(model.compute_losses(batch).values()), main_loss + 0.1 * auxiliary_loss)


@torch.no_grad()
def test_molo_matches_reference():
    model, clips, batch = build_model_and_episode("molo", episodes_per_step=4)
    heads = TrainingHeads(64, 8, 64).eval()
    heads.scales.copy_(torch.tensor([1.5, 0.5]))

    def encode_frames(encoder, frames):
        encoding = build_reference_encoding(len(frames) + 1, 64, lambda j: j / 32)
        tokens = 6.4**0.5 * torch.cat([encoder.token[0], frames]) + encoding
        norm, qkv_projection = encoder.parts
        attention = nn.MultiheadAttention(64, 8).eval()  # its biases are initialized to 0
        attention.in_proj_weight = qkv_projection.weight
        attention.out_proj = encoder.output[0]
        normalized = norm(tokens)
        tokens = tokens + attention(normalized, normalized, normalized)[0]
        return (tokens + encoder.feed_forward(tokens)).relu()

    def compute_motion(feature_maps):
        reduced = model.reduction(feature_maps.transpose(0, 1)).transpose(0, 1)
        return torch.stack([model.alignment(reduced[t + 1]) - reduced[t] for t in range(3)])

    def compute_distance(x, y):
        return 1 - x @ y / (x.norm() * y.norm() + 0.01)

    def match_frames(query, prototype):
        forward = sum(min(compute_distance(x, y) for y in prototype[1:]) for x in query[1:])
        backward = sum(min(compute_distance(x, y) for x in query[1:]) for y in prototype[1:])
        return forward + backward

    def match_query_token(query, prototype):
        return sum(compute_distance(frame, query[0]) for frame in prototype[1:])

    def match_prototype_token(query, prototype):
        return match_query_token(prototype, query)

    feature_maps = model.compute_feature_maps(clips)
    motion_maps = [compute_motion(maps) for maps in feature_maps]
    motion_features = [model.expansion(maps).relu().mean((2, 3)) for maps in motion_maps]
    appearance_features = feature_maps.mean(dim=(3, 4))
    appearance = torch.stack([encode_frames(model.appearance, x) for x in appearance_features])
    motion = torch.stack([encode_frames(model.motion, x) for x in motion_features])
    logits = contrast_loss = 0
    for tokens, weight, scale in ((appearance, 1, 1.5), (motion, 0.3, 0.5)):
        supports, queries = split_by_class(tokens)
        prototypes = [support.mean(dim=0) for support in supports]
        logits -= weight * compute_pairwise(match_frames, queries, prototypes)
        for match_token in (match_query_token, match_prototype_token):
            distances = compute_pairwise(match_token, queries, prototypes)
            contrast_loss += functional.cross_entropy(-scale * distances, QUERY_TARGETS)
    assert_close(predict_episode(model, clips), logits)

    frames = normalize_pixels(clips).permute(0, 1, 4, 2, 3)
    decoded = torch.stack([heads.decoder(maps) for maps in motion_maps])
    residuals = decoded - (frames[:, 1:] - frames[:, :-1])
    base_logits = heads.classifier(appearance.mean(dim=1) + motion.mean(dim=1))
    expected_losses = [
        functional.cross_entropy(logits, QUERY_TARGETS),
        0.6 * functional.cross_entropy(base_logits, BASE_LABELS),
        0.05 * contrast_loss,
        0.05 * residuals.square().mean(),
    ]
    losses = list(model.compute_losses(heads, batch).values())
    assert_close(torch.cat(losses), 4 * torch.stack(expected_losses))


def test_molo_learning_rate_warms_up_and_drops_after_two_and_three_periods():
    episode_counts = (0, 150, 300, 599, 600, 899, 900)
    rates = [MoLoSettings().compute_learning_rate(count) for count in episode_counts]
    assert rates == pytest.approx([1e-5, 3e-5, 5e-5, 5e-5, 5e-6, 5e-6, 5e-7])


@pytest.mark.parametrize(("shots", "step_count"), [(5, 700), (1, 200)])
def test_transfer_head_matches_torch_sgd(shots, step_count):
    model = build_tiny_model("transfer", head_epochs=100)
    supports = 2 * torch.rand(2, 5, shots, 64)
    queries = 2 * torch.rand(2, 7, 64)
    initial_head, batches = model.initialize_head(5, 5 * shots)
    assert len(batches) == step_count
    assert 0.9 / 8 < initial_head.abs().max() <= 1 / 8
    for support, query, logits in zip(supports, queries, model(supports, queries), strict=True):
        head = nn.Linear(64, 5)
        head.load_state_dict({"weight": initial_head[:-1].T, "bias": initial_head[-1]})
        optimizer = torch.optim.SGD(
            head.parameters(), lr=0.01, momentum=0.9, dampening=0.9, weight_decay=0.001
        )
        for batch in batches:
            optimizer.zero_grad()
            functional.cross_entropy(head(support.flatten(0, 1)[batch]), batch // shots).backward()
            optimizer.step()
        assert_close(logits, head(query))


@torch.no_grad()
def test_tune_backbone_does_not_affect_next_episode():
    frozen_model, clips, _ = build_model_and_episode("transfer", head_epochs=2)
    tuned_model, _, _ = build_model_and_episode("transfer", head_epochs=2, tune_backbone=True)
    frozen_logits = predict_episode(frozen_model, clips)
    tuned_logits = predict_episode(tuned_model, clips)
    assert torch.equal(predict_episode(tuned_model, clips), tuned_logits)
    assert not torch.allclose(tuned_logits, frozen_logits, atol=1e-2)
    tuned_model.requires_grad_(False)
    assert_close(tuned_model(*split_episode(clips, tuned_model.settings)), frozen_logits)


def test_transfer_learning_rate_drops_at_configured_epochs(clip_root):
    model = build_tiny_model("transfer")
    (stage,) = model.build_stages(build_train_dataset(model, clip_root / "base"))
    rates = [stage.get_learning_rates(count).new for count in (0, 25 * 48 - 1, 25 * 48, 50 * 48)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5])


@pytest.mark.parametrize(("scale", "channels"), [(0.1, 20), (1, 384), (3, 3)])
def test_logistic_regression_matches_scipy_optimum(scale, channels):
    def compute_loss_and_gradient(parameters, support):
        head = torch.tensor(parameters).view(-1, 4).requires_grad_()
        logits = support.flatten(0, 1).double() @ head[1:] + head[0]
        targets = torch.arange(12) // 3
        loss = head[1:].square().sum() / 2 + functional.cross_entropy(logits, targets) * 12
        return loss.item(), torch.autograd.grad(loss, head)[0].flatten().numpy()

    torch.manual_seed(0)
    supports = scale * torch.randn(2, 4, 3, channels) + 1
    queries = scale * torch.randn(2, 6, channels) + 1
    all_logits = compute_logistic_logits(supports, queries)
    for support, query, logits in zip(supports, queries, all_logits, strict=True):
        initial_parameters = [0] * 4 * (channels + 1)
        optimum = minimize(
            compute_loss_and_gradient,
            initial_parameters,
            args=(support,),
            jac=True,
            method="L-BFGS-B",
            tol=1e-13,
        )
        head = torch.tensor(optimum.x).view(-1, 4).float()
        expected = (query @ head[1:] + head[0]).softmax(dim=1)
        torch.testing.assert_close(logits.softmax(dim=1), expected, atol=2e-3, rtol=0)


def test_tube_mask_covers_same_locations_at_each_time_step():
    visible, masked = videomae.sample_tube_mask(torch.empty(2, 16, 112, 112, 3), 0.9)
    assert masked.shape == (2, 8 * 44)
    assert not torch.equal(masked[0], masked[1])
    assert (torch.cat([visible, masked], dim=1).sort().values == torch.arange(392)).all()
    assert all(len(set((indices % 49).tolist())) == 5 for indices in visible)


@pytest.mark.transformers
@torch.no_grad()
def test_masked_loss_matches_transformers():
    from transformers import VideoMAEConfig, VideoMAEForPreTraining

    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}
    sizes |= {f"decoder_{key}": value // 2 for key, value in sizes.items()}
    sizes |= {"num_hidden_layers": 1, "decoder_num_hidden_layers": 1, "layer_norm_eps": 1e-6}
    config = VideoMAEConfig(image_size=64, num_frames=4, use_mean_pooling=False, **sizes)
    reference = VideoMAEForPreTraining(config).eval()
    encoder = videomae.Encoder(128, 1)
    decoder = videomae.Decoder(128, 1)
    for parameter in reference.parameters():
        parameter.zero_()
    layers_by_name = {
        "videomae.embeddings.patch_embeddings.projection": encoder.embedding,
        "videomae.layernorm": encoder.norm,
        "encoder_to_decoder": decoder.narrowing,
        "decoder.norm": decoder.head[0],
        "decoder.head": decoder.head[1],
    }
    for prefix, (block,) in (
        ("videomae.encoder.layer.0", encoder.blocks),
        ("decoder.decoder_layers.0", decoder.blocks),
    ):
        layers_by_name |= {
            f"{prefix}.layernorm_before": block.norm1,
            f"{prefix}.layernorm_after": block.norm2,
            f"{prefix}.intermediate.dense": block.linear1,
            f"{prefix}.output.dense": block.linear2,
            f"{prefix}.attention.output.dense": block.self_attn.out_proj,
        }
        qkv_weights = block.self_attn.in_proj_weight.chunk(3)
        for name, weight in zip(("query", "key", "value"), qkv_weights, strict=True):
            reference.get_parameter(f"{prefix}.attention.attention.{name}.weight").copy_(weight)
    for name, layer in layers_by_name.items():
        weights = layer.state_dict()
        if layer is encoder.embedding:
            weights["weight"] = weights["weight"].view(128, 2, 16, 16, 3).permute(0, 4, 1, 2, 3)
        reference.get_submodule(name).load_state_dict(weights)
    reference.mask_token.copy_(decoder.mask_token)
    clips = torch.randint(256, (2, 4, 64, 64, 3), dtype=torch.uint8)
    visible, masked = videomae.sample_tube_mask(clips, 0.75)
    mask = torch.zeros(2, 32, dtype=torch.bool).scatter(1, masked, True)
    expected = reference(normalize_pixels(clips).permute(0, 1, 4, 2, 3), bool_masked_pos=mask).loss
    assert decoder(encoder, clips, visible, masked).mean() == pytest.approx(expected.item(), 1e-5)


def test_cdfsl_v_curriculum_matches_reference(clip_root):
    weights = [compute_consistency_weight(progress) for progress in (0, 0.5, 1)]
    assert weights == pytest.approx([0.063, 0.5, 0.937], 1e-2)
    model = build_tiny_model("cdfsl_v", epochs=4)
    dataset = build_train_dataset(model, clip_root / "base", novel=clip_root / "novel")
    masked_stage, stage = model.build_stages(dataset)
    assert (masked_stage.sample_count, stage.sample_count) == (48 + 36, 48)
    student, teacher = stage.objective.module
    weight = compute_consistency_weight(3 / 4)
    assert stage.get_learning_rates(3 * 48 + 16) == pytest.approx((0.01 * (1 - weight), 0.01))
    assert set(stage.objective.pretrained_parameters) == set(model.parameters())

    initial_teacher_weight = teacher[1].weight.clone()
    nn.init.normal_(student[1].weight, std=0.1)
    requests = [SampleRequest(index, position=3 * 48 + index) for index in (0, 7)]
    batch = load_batch(stage.load_sample, requests)
    base, weak, strong = batch.clips.unbind(dim=1)
    targets = (teacher(weak) / 0.1).softmax(dim=1)
    expected = functional.cross_entropy(student(base), batch.labels, reduction="none")
    expected -= weight * (targets * student(strong).log_softmax(dim=1)).sum(dim=1)
    assert_close(sum(stage.objective.compute_losses(batch).values()), expected)
    stage.objective.after_step()
    assert_close(teacher[1].weight, 0.9 * initial_teacher_weight + 0.1 * student[1].weight)


@torch.no_grad()
def test_time_reversal_changes_trajectory_but_not_dinov2_prototypes():
    clip = create_random_clips(1, 28)
    clips = torch.cat([clip, clip.flip(1)])
    assert_close(*build_tiny_model("dinov2_prototypes").embed(clips))
    # The appearance and the two trend coefficients, without the movement.
    forward, backward = build_tiny_model("trajectory").embed(clips)[:, :384].unflatten(1, (3, 128))
    for forward_part, backward_part, sign in zip(forward, backward, (1, -1, 1), strict=True):
        assert forward_part.norm() > 1e-3
        assert_close(forward_part, sign * backward_part)


def test_movement_locates_changed_patch():
    patches = torch.eye(11)[:9].repeat(1, 2, 1, 1)
    patches[0, :, 2] = torch.eye(11)[9:]  # the top right patch of 3 × 3
    assert_close(compute_movement(patches)[0, 0, 1:], torch.tensor([1.0, -1, 1, 1, -1]))


@torch.no_grad()
def test_transfer_is_stable_on_large_features():
    model = build_tiny_model("transfer", head_epochs=100)
    # As after a ReLU, all features share a large component.
    class_means = 20 + 0.5 * torch.randn(200, 3, 1, model.channels)
    features = class_means + 0.5 * torch.randn(200, 3, 5, model.channels)
    support, query = features.split([4, 1], dim=2)

    def measure_accuracy():
        return (model(support, query[:, :, 0]).argmax(dim=2) == torch.arange(3)).float().mean()

    assert measure_accuracy() > 0.8
    model.settings.max_feature_norm = 0
    assert measure_accuracy() < 0.7


def create_trajectory_embeddings():
    """Return the embeddings of an episode, and each normalized component with its weight."""
    embeddings = torch.randn(12, 7 * 64 + 18) + 1
    centered = embeddings - embeddings[:6].mean(dim=0)
    components = list(centered.split([128, 256, 18, 64], dim=1))
    components[2] = components[2] / components[2][:6].std(dim=0)
    unit_vectors = [component / component.norm(dim=1, keepdim=True) for component in components]
    return embeddings, list(zip(unit_vectors, (5.5, 3, 1.5, 2), strict=True))


def test_trajectory_matches_primal_ridge_regression():
    model = build_tiny_model("trajectory", shots=SHOTS)
    embeddings, components = create_trajectory_embeddings()
    features = torch.cat([vectors * (weight / 12) ** 0.5 for vectors, weight in components], dim=1)
    support, query = features[:6], features[6:]
    targets = torch.eye(3).repeat_interleave(SHOTS, dim=0)
    gram = support.T @ support + torch.eye(features.shape[1])
    logits = 12 * query @ gram.inverse() @ support.T @ targets
    assert_close(model(*split_episode(embeddings, model.settings)), logits[None])


def test_trajectory_with_first_values_matches_prototypes():
    def compute_similarity(query, support):
        return query @ support.sum(0) / support.sum(0).norm()

    model = build_tiny_model("trajectory", shots=SHOTS, **METHODS["trajectory"].first_values)
    embeddings, components = create_trajectory_embeddings()
    logits = 0
    for vectors, weight in components[:3]:
        supports, queries = split_by_class(vectors)
        logits += weight * compute_pairwise(compute_similarity, queries, supports)
    assert_close(model(*split_episode(embeddings, model.settings)), logits)


def test_foreground_is_the_patch_that_changes():
    middle_patches = torch.randn(1, 1, 16, 64).repeat(1, 4, 1, 1)
    final_patches = torch.eye(16).expand(1, 4, -1, -1)
    assert_close(pool_foreground(0 * middle_patches, final_patches), torch.full((1, 16), 0.25))
    middle_patches[0, :, 5] = torch.randn(4, 64)
    assert pool_foreground(middle_patches, final_patches)[0, 5] > 0.99


@pytest.mark.parametrize("name", METHODS)
@torch.no_grad()
def test_logits_are_independent_of_other_queries_and_episodes(name):
    model = build_tiny_model(name)
    clips = create_random_clips(16, model.settings.size).unflatten(0, (2, 8))
    embeddings = model.embed(clips.flatten(0, 1)).unflatten(0, (2, 8))
    batched_logits = model(embeddings[:, :6].unflatten(1, (3, 2)), embeddings[:, 6:])
    for episode_index, query_index in product(range(2), repeat=2):
        embeddings = model.embed(clips[episode_index, [*range(6), 6 + query_index]])
        logits = model(embeddings[:6].unflatten(0, (3, 2))[None], embeddings[None, 6:])
        expected = batched_logits[episode_index, query_index]
        torch.testing.assert_close(logits[0, 0], expected, rtol=1e-2, atol=1e-2)


def test_each_episode_comes_from_one_uniformly_sampled_base_set(clip_root):
    model = build_tiny_model("protonet")
    dataset = build_train_dataset(model, clip_root / "base", clip_root / "novel")
    dataset.crop = "none"
    episodes = EpisodeDataset(dataset, 3, 1, 2)
    requests = [SampleRequest(0, 0, index, index) for index in range(400)]
    labels = torch.stack([episodes.load_episode(request).labels for request in requests])
    is_second_set = labels >= 8
    assert dataset.class_count == 14
    assert (is_second_set == is_second_set[:, :1]).all()
    assert abs(is_second_set.float().mean() - 0.5) < 0.08
    assert torch.equal(labels[:, :3].repeat_interleave(2, dim=1), labels[:, 3:])
