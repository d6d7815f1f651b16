"""Sequences, Graphs and OneOfs, from the env's value to the network's output."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, OneOf, Sequence, Text, Tuple

from lit_ppo import BadInput, NetworkConfig, Step
from lit_ppo.envs.padding import padder
from lit_ppo.envs.spaces.layout import Layout, Spec
from lit_ppo.envs.spaces.padded_spaces import padded_space, unpadded_space
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.config import PolicyConfig
from lit_ppo.networks.encoders import WIDTH, MessagePassing
from lit_ppo.support.trees import rows_where
from tests.toy_spaces import MOST, SCENE, SPACES, draw

EACH_SPACE = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


def policy_for(space, max_items=MOST, **network):
    torch.manual_seed(0)
    return ActorCritic(Spec(padded_space(space, max_items), Discrete(3)), PolicyConfig(NetworkConfig(**network)))


def step_for(policy, values):
    space, everywhere = policy.spec.observation, torch.ones(len(values), dtype=bool)
    obs = Layout(space, "obs").stack([padder(space)(value) for value in values])
    return Step({name: torch.from_numpy(part) for name, part in obs.items()}, everywhere, everywhere)


def features(policy, values):
    return policy(step_for(policy, values), None).features


def some(space, count=12):
    rng = np.random.default_rng(0)
    return [draw(space, rng) for _ in range(count)]


@EACH_SPACE
def test_a_padded_value_lies_in_the_padded_space_which_a_checkpoint_can_hold(space):
    spec = Spec(padded_space(space, MOST), Discrete(2))
    assert Spec.from_dict(spec.to_dict()) == spec
    assert padded_space(unpadded_space(spec.observation), 7) == padded_space(space, 7)
    for value in some(space):
        assert value in space and padder(spec.observation)(value) in spec.observation


@pytest.mark.parametrize(
    "space",
    [
        Sequence(Dict(a=Box(0, 1), b=Sequence(Discrete(2)), c=OneOf([Discrete(2), Box(0, 1)])), stack=True),
        Sequence(Tuple([Text(3), Tuple([Discrete(2), Box(0, 1)])]), stack=True),
        Graph(Dict(a=Box(0, 1), b=OneOf([Discrete(2), Box(0, 1)])), None),
        Graph(Box(0, 1), OneOf([Discrete(2), Box(0, 1)])),
    ],
    ids=str,
)
def test_gymnasiums_own_nested_samples_are_padded(space):
    space.seed(0)
    layout = Layout(padded := padded_space(space, 30), "obs")
    assert all(padder(padded)(space.sample()) in layout.space for _ in range(5))


@pytest.mark.parametrize(("stack", "first_numbers"), [(False, [1, 3]), (True, [1, 2])])
def test_the_space_says_whether_arrays_are_items_or_columns(stack, first_numbers):
    pad = padder(padded_space(Sequence(Tuple([Discrete(9), Discrete(9)]), stack=stack), 2))
    assert pad((np.array([1, 2]), np.array([3, 4])))["@items"][0].tolist() == first_numbers


def test_a_sequence_is_padded_with_the_value_nearest_to_zero():
    padded = padder(padded_space(SPACES["dicts"], 3))(({"place": [2, 3], "kind": 3}, {"place": [4, 5], "kind": 2}))
    assert padded["@present"].tolist() == [1, 1, 0] and padded["@items"]["kind"].tolist() == [3, 2, 1]
    assert padded["@items"]["place"].tolist() == [[2, 3], [4, 5], [1, 1]]


@EACH_SPACE
def test_neither_the_amount_nor_the_content_of_padding_changes_an_output_or_a_statistic(space):
    tight, loose, values = policy_for(space), policy_for(space, MOST + 3), some(space)
    steps = [step_for(policy, values) for policy in (tight, loose)]
    layout = Layout(loose.spec.observation, "obs")
    noise = layout.stack([layout.space.sample() for _ in values])
    for name, part in steps[1].obs.items():
        if "@items" in name:
            is_real = steps[1].obs[name.partition("@items")[0] + "@present"].bool()
            part.copy_(rows_where(is_real, part, torch.from_numpy(noise[name])))

    outputs = []
    for policy, step in zip((tight, loose), steps, strict=True):
        policy.observe(step)
        policy.inputs.refresh()
        outputs.append(policy(step, None).features)
    torch.testing.assert_close(tight.state_dict(), loose.state_dict())
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)
    assert outputs[0].std(0).min() > 0


def test_all_items_share_the_statistics_of_the_real_ones():
    policy = policy_for(Sequence(Box(-9, 9, (1,))))
    policy.observe(step_for(policy, [([1], [2], [6]), (), ([3],)]))
    moments = policy.inputs.entries["@items"].normalizer.statistics.moments
    assert (moments.count.item(), moments.mean.item(), moments.std.item() ** 2) == pytest.approx((4, 3, 3.5))


def test_in_a_set_the_order_of_items_nodes_and_edges_changes_nothing_but_their_content_does():
    policy, scene = policy_for(SCENE, ordered=False), draw(SCENE, np.random.default_rng(0), count=MOST)
    (nodes, edges, links), order = scene["roads"], np.array([2, 0, 3, 1])
    roads = GraphInstance(nodes[order], edges[::-1], order.argsort()[links][::-1])
    changes = [
        {"things": scene["things"][::-1], "roads": roads},
        {"things": scene["things"][1:]},
        {"things": scene["things"][1:] + scene["things"][1:2]},
        {"roads": GraphInstance(nodes, 1 - edges, links)},
        {"roads": GraphInstance(nodes, edges, links[:, ::-1])},
        {"tool": (0, 0) if scene["tool"][0] else (1, np.zeros(3))},
    ]
    same, *others = (features(policy, [scene | own for own in changes]) - features(policy, [scene])).abs().amax(1)
    assert same < 1e-5 and min(others) > 1e-3


def test_an_option_of_zeros_still_says_that_it_was_chosen():
    first, second = features(policy_for(OneOf([Box(-1, 1, (1,))] * 2)), [(0, [0]), (1, [0])])
    assert not torch.allclose(first, second)


def test_message_passing_equals_a_loop_over_the_edges():
    passing, nodes, kinds = MessagePassing(edge_width=1), torch.randn(4, WIDTH), torch.randn(6, 1)
    links = torch.tensor([[0, 1], [0, 1], [1, 2], [3, 3], [2, 0], [1, 3]])  # a double edge, a loop, and then padding
    found = passing(nodes[None], links[None], kinds[None], torch.arange(6)[None] < 5)[0]
    for hop in passing.hops:
        sums = torch.zeros(4, 4, WIDTH)  # over outgoing edges, plain and weighted, and then over incoming ones
        for (source, target), kind in zip(links[:5], kinds, strict=False):
            weights = torch.cat([torch.ones(1), passing.weigh(kind)])[:, None]
            sums[source, :2] += weights * nodes[target]
            sums[target, 2:] += weights * nodes[source]
        nodes = nodes + hop(torch.cat([nodes, sums.flatten(1)], dim=1))
    torch.testing.assert_close(found, nodes, atol=1e-4, rtol=0)


def ring(count, edges):
    return GraphInstance(np.zeros(count, int), np.zeros(len(edges), int), np.array(edges))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Sequence(Discrete(2)), (0, 1, 0), "'seen' has 3 items, but data.max_items is 2"),
        (Graph(Discrete(2), Discrete(2)), ring(3, [[0, 1]]), "'seen' has 3 nodes, but data.max_items is 2"),
        (
            Graph(Discrete(2), Discrete(2)),
            ring(2, [[0, 1]] * 5),
            "'seen' has 5 edges, but the square of data.max_items is 4",
        ),
        (Graph(Discrete(2), Discrete(2)), ring(1, [[0, 1]]), "edge_links of the observation 'seen' name the node 1"),
        (Graph(Discrete(2), None), ring(2, [[0, 1, 0], [1, 0, 0]]), r"edge_links .* shape \(2, 3\).* Transpose it"),
        (Graph(Discrete(2), None), ring(2, [[0, 1, 1]]), r"edge_links .* shape \(1, 3\)"),
        (Graph(Discrete(2), Box(0, 1, (3,))), ring(2, [[0, 1]]), r"'edges' has shape \(1,\)"),
        (Graph(Discrete(2), Discrete(2)), ([0, 1], None, [[0, 1]]), "'seen' has edge_links, but its edges are None"),
        (Graph(Box(0, 1, (3,)), None), ring(2, [[0, 1]]), r"'nodes' has shape \(2,\)"),
        (Graph(Discrete(2), None), 7, "'seen' must be a GraphInstance"),
        (Sequence(Box(0, 1, (2,))), ([1, 1, 1],), r"items of the observation 'seen': .* has shape \(3,\)"),
        (Sequence(Dict(a=Discrete(2))), ({"b": 1},), "items of the observation 'seen': 'a' does not have the form"),
        (Sequence(Discrete(2)), None, "'seen' does not have the form of its space"),
        (OneOf([Discrete(2)]), (1, 0), "'seen' is a OneOf with no space number 1"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(space, value, message):
    with pytest.raises(BadInput, match=message):
        padder(padded_space(Dict(seen=space), 2))({"seen": value})
