import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.rollout.episodes import Episode, Episodes
from lit_ppo.rollout.recording import Recorded
from lit_ppo.types import Segment, Step

ENVS = 3
KEYS = {"cost": "total", "speed": "mean", "level": "last", "coins": "sum"}


def recorded(reward, active, ended, values, is_given, before):
    """As in a real recording, a key that no env gave in these steps is absent."""
    last_infos = [{"at": (before + t, env)} for t, env in zip(*ended.nonzero(), strict=True)]
    keys = {key: k for k, key in enumerate(KEYS) if is_given[..., k].any()}
    reward, active, ended, values, is_given = map(torch.tensor, (reward, active, ended, values, is_given))
    step = Step({}, ended, active)
    infos = {key: values[..., k] for key, k in keys.items()}
    segment = Segment(step, {}, reward, ended, torch.zeros_like(ended), infos, {}, {}, None, step, None)
    return Recorded(segment, {key: is_given[..., k] for key, k in keys.items()}, last_infos)


def one_at_a_time(reward, active, ended, values, is_given):
    starts = [0] * ENVS
    for t, env in zip(*ended.nonzero(), strict=True):
        steps = slice(starts[env], t + 1)
        starts[env] = t + 1
        totals = {"cost": 0.0}
        for k, key in enumerate(KEYS):
            if seen := values[steps, env, k][is_given[steps, env, k]].tolist():
                total = np.cumsum(seen)[-1]
                totals[key] = {"speed": total / len(seen), "level": seen[-1]}.get(key, total)
        earned = np.cumsum(reward[steps, env])[-1]
        yield Episode(earned, active[steps, env].sum(), totals["cost"], {"at": (t, env)}, env, t + 1, totals)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.sampled_from([0, 0.2, 1]), st.integers(0, 99))
def test_the_records_are_exact_however_the_steps_are_cut_into_segments(lengths, end_rate, seed):
    random, shape = np.random.default_rng(seed), (sum(lengths), ENVS)
    reward = random.normal(size=shape) * 10.0 ** random.integers(-20, 20, shape)
    is_given = random.random((*shape, len(KEYS))) < 0.2
    values = random.normal(size=is_given.shape) * is_given
    columns = (reward, random.random(shape) < 0.9, random.random(shape) < end_rate, values, is_given)

    episodes = Episodes(ENVS, window=4, per_env=True, keep=True, info_keys=KEYS)
    episodes.leave_out([1])
    before = 0
    for length in lengths:
        episodes.add(recorded(*(column[before : before + length] for column in columns), before), before)
        before += length

    expected = list(one_at_a_time(*columns))
    left_out = next((episode for episode in expected if episode.env == 1), None)
    expected = [episode for episode in expected if episode is not left_out]
    assert episodes.kept == expected
    assert (episodes.total, list(episodes.recent)) == (len(expected), expected[-4:])
    assert episodes.per_env.get(2, []) == [episode for episode in expected if episode.env == 2]
