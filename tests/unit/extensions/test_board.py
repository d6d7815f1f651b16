import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from lit_ppo import BadInput
from lit_ppo.features.board import Board


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_piece_gives_the_same_features_wherever_it_stands_and_other_entries_follow(channels_last):
    boards = torch.zeros(2, 6, 7, 2)
    boards[0, 2, 2, 1] = boards[1, 3, 4, 1] = 1
    boards = boards if channels_last else boards.movedim(-1, 1)
    space = Dict(board=Box(0, 1, tuple(boards.shape[1:])), more=Box(0, 9, (3,)))
    features = Board(space, (4, 5), channels_last)({"board": boards, "more": torch.full((2, 3), 7.0)})
    squares = features[:, :-3].view(2, 6, 7, 5)
    assert squares.any() and (features[:, -3:] == 7).all()
    torch.testing.assert_close(squares[0].roll((1, 2), (0, 1)), squares[1])


@pytest.mark.parametrize("space", [Box(0, 1, (9,)), Dict(board=Box(0, 1, (3, 3, 2)), turn=Discrete(2))])
def test_a_space_that_is_no_board_is_refused(space):
    with pytest.raises(BadInput, match="three dimensions"):
        Board(space)
