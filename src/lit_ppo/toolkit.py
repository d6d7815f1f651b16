"""The building blocks that the built-in features use beside the names in `lit_ppo`. Your own plug-ins may too."""

from lit_ppo.algorithms.losses import within_limit
from lit_ppo.algorithms.returns import accumulate, discounted_returns
from lit_ppo.algorithms.values import evaluate, truncation_bootstrap_value, value_of
from lit_ppo.envs.infos import (
    DEFAULT_INFO_KEYS,
    OTHER_INFO_KEYS,
    SUM_REDUCTIONS,
    as_info,
    numbers_in,
    observation_and_info,
    one_flag,
    one_number,
    success_of,
    with_default_info_keys,
)
from lit_ppo.envs.inspection import is_for_scoring, layers_of
from lit_ppo.envs.simulators.interfaces import Simulator, to_gymnasium
from lit_ppo.envs.spaces.layout import (
    AGENT_ID,
    WORDS_KEY,
    Arrays,
    Layout,
    Spec,
    choices_of,
    differences,
    is_text,
    leaf_spaces,
    shape_of,
)
from lit_ppo.envs.spaces.masks import (
    MASK_KEY,
    MASK_METHOD,
    MASK_SOURCE_KEY,
    MaskLayout,
    MaskSource,
)
from lit_ppo.envs.spaces.padded_spaces import count_words, padded_space
from lit_ppo.networks.actor_critic import ActorCritic, MemoryLayout
from lit_ppo.networks.config import PolicyConfig, check_weights
from lit_ppo.networks.distributions import Categorical, Gaussian, Joint, gumbel_noise
from lit_ppo.networks.encoders import choices_by_path, to_vectors
from lit_ppo.networks.layers import evaluating, full_precision, orthogonal
from lit_ppo.networks.normalizers import Normalizer, ReturnNormalizer
from lit_ppo.networks.policy import ALL_TEAMS, Act, Acted, Policy, PolicySpec, Rules
from lit_ppo.rollout.agent import Agent
from lit_ppo.rollout.assembler import EpisodeAssembler
from lit_ppo.rollout.collector import collect_from
from lit_ppo.rollout.episodes import Episode
from lit_ppo.rollout.evaluation import Player, Referee, Score, Verdict, is_clearly_negative, score_episodes
from lit_ppo.rollout.plan import BYTES_PER_STEP, Plan, bytes_per_step, check_replay_fits
from lit_ppo.rollout.roller import Actor
from lit_ppo.runs.settings import LagrangianConfig, MultiAgentConfig, ReplayConfig, SelfPlayConfig
from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.support.distributed import gather, rank, stack_ranks
from lit_ppo.support.errors import TrainingError, below_one, count, file_path, number, one_line, positive, suggestion
from lit_ppo.support.imports import Choice, require
from lit_ppo.support.moments import OUTLIER_STDS, Moments
from lit_ppo.support.seeding import Stream, derive_seed, generator
from lit_ppo.support.trees import (
    as_tensors,
    concat,
    differs,
    index_tensors,
    leaves,
    map_tensors,
    rows_where,
    to_serializable,
)
from lit_ppo.types import Row, SignalTargets, Tensors
