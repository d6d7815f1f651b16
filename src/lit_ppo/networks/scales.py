"""Warnings about observations and rewards whose units would keep a network from learning."""

import torch
from torch import Tensor

from lit_ppo.networks.normalizers import Normalizer

WHERE = "in data.env, or with a wrapper in data.wrappers."
LARGEST = 1e18  # the square of a larger number overflows float32
COARSE = 0.1  # floats that are spaced further apart than this may hide an observation's changes


def describe_reward_scale(low: float, high: float, normalize_rewards: bool, normalize_values: bool) -> str | None:
    """Return a warning if rewards from `low` to `high` are too small, too large or too offset to learn from."""
    size, text = max(-low, high), f"The rewards so far go from {low:.7g} to {high:.7g}."
    if 0 < size < 1e-4 or size > LARGEST:  # beyond what data.normalize_rewards can scale
        return f"{text} That scale is too {'large' if size > 1 else 'small'} to learn from. Rescale them {WHERE}"
    if 0 < size < 1e-3 and not normalize_rewards:
        return f"{text} That is smaller than the critic's noise. Start a new run with data.normalize_rewards true."
    if size > 1000 and not (normalize_rewards or normalize_values):
        return f"{text} At that scale the critic's loss swamps the policy's. Set model.normalize_values to true."
    if 0 < high - low < size / 50:
        return f"{text} They vary too little for their size to be learned from. Subtract their offset {WHERE}"
    return None


def describe_image_scale(raw: Tensor, stretched: Tensor) -> str | None:
    """Return a warning if an image fills little of its bounds, or far exceeds them. In `stretched` they are [0, 1]."""
    spread = float(stretched.max() - stretched.min())
    if 0 < spread < 0.01 or spread > 10:
        return (
            f"goes from {raw.min():.3g} to {raw.max():.3g}, but an image is scaled by its space's bounds, which are "
            "far from that. Correct the bounds in data.env's observation_space."
        )
    return None


def describe_number_scale(raw: Tensor, normalizer: Normalizer | None) -> str | None:
    """Return a warning if [N, ...] observations reach the network too large, too small or too coarsely rounded."""
    numbers = raw.cpu().double().reshape(len(raw), -1)
    size, std = numbers.abs().amax(0), numbers.std(0, correction=0)
    if size.max() > LARGEST:
        return f"reaches {size.max():.3g}, which is too large for the dtype float32. Rescale it {WHERE}"
    dtype = torch.float16 if raw.dtype == torch.float16 else torch.float32  # the coarsest on the way to the network
    gap = size * torch.finfo(dtype).eps
    # Count an element as constant if it varies only by rounding, relative to its own size or to the other elements.
    noise = size * torch.finfo(raw.dtype if raw.is_floating_point() else torch.float64).eps
    varies = std > noise.clamp(min=1e-12 * std.max())
    if (hidden := (std <= gap) & (varies | (gap > COARSE))).any() or (dtype == torch.float16 and not size.any()):
        return (
            f"has a number near {(size * hidden).max():.3g} whose changes, if any, are too small for the dtype "
            f"{str(dtype).removeprefix('torch.')} to show. Subtract its offset, or rescale it, {WHERE}"
        )
    if normalizer is None:
        if size.max() > 1000 or 0 < std.max() < 0.001:
            text = f"reaches {size.max():.3g} and varies by {std.max():.3g}, and is not scaled"
            return f"{text}. Set model.normalize_observations to true."
    elif (small := varies & (std**2 < normalizer.min_var)).any():
        return f"has a number that varies by {std[small].max():.3g}, too little to standardise. Rescale it {WHERE}"
    return None
