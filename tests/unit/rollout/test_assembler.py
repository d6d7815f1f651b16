import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.rollout.assembler import EpisodeAssembler


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 6), st.none() | st.integers(1, 5))
def test_it_gives_what_a_list_for_each_stream_would(seed, streams, steps, longest):
    torch.manual_seed(seed)
    assembler, lists = EpisodeAssembler(longest), [[] for _ in range(streams)]
    for numbers in torch.arange(5 * steps * streams).view(5, steps, streams):
        active = torch.rand(steps, streams) < 0.8
        ended, expected = active & (torch.rand(steps, streams) < 0.2), []
        for t, stream in active.nonzero().tolist():
            lists[stream].append(numbers[t, stream].item())
            if ended[t, stream]:
                expected, lists[stream] = expected + lists[stream], []
        lists = [held[-(longest or 0) :] for held in lists]
        assert assembler.add({"n": numbers}, active, ended)["n"].tolist() == expected
