"""Multinomial logistic regression, batched over episodes."""

import torch
from torch import Tensor
from torch.nn import functional

MAX_ITERATIONS = 1000
GRADIENT_TOLERANCE = 1e-4


def compute_logistic_logits(support: Tensor, query: Tensor) -> Tensor:
    """Fit a classifier to `support` [E, N, K, D]. Return the logits [E, M, N] of `query` [E, M, D].

    The fit minimizes ½‖W‖² + Σ CE with an unpenalized intercept. W lies in the span of the centered
    support. On the principal axes of that span, Böhning's bound on the Hessian is diagonal, which
    gives Nesterov's method a safe step size for each axis.
    """
    episode_count, ways, shots, _ = support.shape
    support = support.flatten(1, 2).double()
    mean = support.mean(dim=1, keepdim=True)
    support, query = support - mean, query - mean
    eigenvalues, eigenvectors = torch.linalg.eigh(support @ support.mT)
    valid_mask = eigenvalues > 1e-12 * eigenvalues.amax(dim=1, keepdim=True)
    projection = eigenvectors * torch.where(valid_mask, eigenvalues.rsqrt(), 0)[:, None]

    def project_features(features: Tensor) -> Tensor:
        """Return the coordinates on the principal axes, and a 1 for the intercept."""
        return functional.pad(features @ support.mT @ projection, (0, 1), value=1)

    inputs = project_features(support)
    penalty_mask = functional.pad(torch.ones_like(eigenvalues), (0, 1))[:, None]
    step_sizes = 1 / (inputs.square().sum(dim=1, keepdim=True) / 2 + penalty_mask)
    targets = torch.eye(ways).repeat_interleave(shots, dim=1).to(support)

    weights = lookahead = support.new_zeros(episode_count, ways, inputs.shape[2])
    momentum_steps = support.new_zeros(episode_count, 1, 1)  # since the last restart
    for _ in range(MAX_ITERATIONS):
        probabilities = (lookahead @ inputs.mT).softmax(dim=1)
        gradient = (probabilities - targets) @ inputs + penalty_mask * lookahead
        unconverged = gradient.abs().amax(dim=(1, 2), keepdim=True) > GRADIENT_TOLERANCE
        update = lookahead - step_sizes * gradient * unconverged - weights
        weights = weights + update
        # Adaptive restart: reset the momentum unless the update is a descent direction.
        is_descent = (gradient * update).sum(dim=(1, 2), keepdim=True) <= 0
        momentum_steps = (momentum_steps + 1) * unconverged * is_descent
        lookahead = weights + momentum_steps / (momentum_steps + 3) * update
        if not unconverged.any():
            break
    return (project_features(query) @ weights.mT).float()
