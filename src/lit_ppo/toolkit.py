"""The building blocks that the built-in features use beside the names in `lit_ppo`. Your own plug-ins may too."""

from lit_ppo.algorithms.returns import accumulate, discounted_returns
from lit_ppo.networks.config import check_weights
from lit_ppo.networks.layers import orthogonal
from lit_ppo.support.distributed import gather, rank
from lit_ppo.support.errors import TrainingError, choice, count, count_or_none, number, positive
from lit_ppo.support.trees import as_tensors, concat, map_tensors, rows_where
from lit_ppo.types import Row, Tensors
