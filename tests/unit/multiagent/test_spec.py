import pytest
from gymnasium.spaces import Box, Dict, Discrete

from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.features.agents.joint import joint_spec
from lit_ppo.runs.building import make_spec, spec_from_dict
from lit_ppo.runs.settings import MultiAgentConfig
from lit_ppo.support.errors import BadInput

SMALL, LARGE = Spec(Box(0, 1), Discrete(2)), Spec(Box(0, 1), Discrete(3))
SECRETIVE = Spec(Dict(seen=Box(0, 1), secret=Discrete(2)), Discrete(2))


def spec_of(agents, state=None, critic_keys=(), **config):
    return make_spec(joint_spec(agents, state), MultiAgentConfig(**config), critic_keys)


@pytest.mark.parametrize(
    ("config", "teams"),
    [
        ({}, {"red": ["red_9", "red_10"], "blue_0": ["blue_0", "blue_2"], "blue_1": ["blue_1"]}),
        ({"method": "HAPPO"}, {agent: [agent] for agent in ("red_9", "blue_0", "red_10", "blue_1", "blue_2")}),
        (
            {"teams": {"b": ["blue_1"], "a": ["blue_2", "red_10", "blue_0", "red_9"]}},
            {"a": ["red_9", "blue_0", "red_10", "blue_2"], "b": ["blue_1"]},
        ),
    ],
)
def test_teams_follow_stems_and_spaces_or_the_config_and_keep_the_envs_order(config, teams):
    result = spec_of({"red_9": SMALL, "blue_0": SMALL, "red_10": SMALL, "blue_1": LARGE, "blue_2": SMALL}, **config)
    assert list(result.teams.items()) == list(teams.items())
    assert spec_from_dict(result.to_dict()) == result


@pytest.mark.parametrize(
    ("method", "state", "sees"),
    [
        ("ippo", Box(0, 1), ["seen", "secret", "@id"]),
        ("mappo", Box(0, 1), ["seen", "secret", "@state", "@id"]),
        (
            "mappo",
            None,
            ["seen", "secret", "@id", *(f"@agents/a{i}/{key}" for i in "01" for key in ("secret", "seen"))],
        ),
        ("happo", Box(0, 1), ["@state", "@agents/a0/secret", "@agents/a1/secret"]),
    ],
)
def test_what_critics_and_actors_see(method, state, sees):
    specs = spec_of({"a0": SECRETIVE, "a1": SECRETIVE}, state, ["secret"], method=method, agent_ids=True).specs
    first, *_, last = *specs.values(), specs.get("critic", specs.get("a"))
    assert set(last.leaves) == set(sees) and list(first.observation) == ["seen"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"teams": {"a": ["x_0"]}}, "leaves out x_1"),
        ({"teams": {"a": ["x_0", "x_1"], "b": ["x_1"]}}, "x_1 is in both a and b"),
        ({"teams": {"a": ["x0", "x_1"]}}, "no agent 'x0'. Did you mean x_0?"),
        ({"teams": {"a": "x_0"}}, "a list of agents"),
        ({"teams": "shared", "method": "happo"}, "happo updates one agent at a time"),
        ({"teams": {"critic": ["x_0"], "b": ["x_1"]}, "method": "happo"}, "the critic's name"),
        ({"critic_keys": ["secrets"]}, "has secret, seen. Did you mean secret?"),
        ({"critic_keys": ["secret", "seen"]}, "leaves nothing"),
    ],
)
def test_bad_teams_are_refused(config, cause):
    with pytest.raises(BadInput, match=cause):
        spec_of({"x_0": SECRETIVE, "x_1": SECRETIVE}, **config).specs  # noqa: B018
