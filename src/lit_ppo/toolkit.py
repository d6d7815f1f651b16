"""The building blocks that the built-in features use beside the names in `lit_ppo`. Your own plug-ins may too."""

from lit_ppo.algorithms.losses import within_limit
from lit_ppo.algorithms.returns import accumulate, discounted_returns
from lit_ppo.algorithms.values import evaluate, truncation_bootstrap_value, value_of
from lit_ppo.envs.spaces.layout import Arrays, Layout, Spec, choices_of, is_text, leaf_spaces, shape_of
from lit_ppo.envs.spaces.masks import KEY, MaskLayout
from lit_ppo.envs.spaces.words import WORDS, count_words
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.chunk_memory import memory_at
from lit_ppo.networks.config import check_weights
from lit_ppo.networks.encoders import to_vectors
from lit_ppo.networks.layers import evaluating, orthogonal
from lit_ppo.networks.normalizers import Normalizer
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.assembler import EpisodeAssembler
from lit_ppo.rollout.collector import collect_from
from lit_ppo.rollout.plan import BYTES_PER_STEP, Plan, bytes_per_step, check_replay_fits
from lit_ppo.runs.settings import LagrangianConfig, ReplayConfig
from lit_ppo.support.distributed import gather, rank
from lit_ppo.support.errors import (
    TrainingError,
    below_one,
    choice,
    count,
    count_or_none,
    file_path,
    number,
    one_line,
    positive,
)
from lit_ppo.support.imports import require
from lit_ppo.support.moments import Moments
from lit_ppo.support.running_moments import LIMIT
from lit_ppo.support.serialization import differs, to_serializable
from lit_ppo.support.trees import as_tensors, concat, leaves, map_tensors, rows_where
from lit_ppo.types import Row, SignalTargets, Tensors
