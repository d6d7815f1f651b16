"""Play a turn-based game against a checkpoint, in the terminal. The game needs a Discrete action.

python examples/play.py runs/tictactoe/*/checkpoints/best.ckpt --seat 1
"""

import argparse

from terminal import ask, show

from lit_ppo import BadInput, RolloutDataModule, load_agent


def play(path, seat, deterministic, seed):
    env = RolloutDataModule.load_from_checkpoint(path).make_env()
    agent = load_agent(path, trust=True, env=env)
    if not hasattr(env, "agent_iter"):
        raise BadInput(f"{path} was not trained on a turn-based game.")
    if not 0 <= seat < len(env.possible_agents):
        raise BadInput(f"--seat must be from 0 to {len(env.possible_agents) - 1}.")
    you, returns = env.possible_agents[seat], dict.fromkeys(env.possible_agents, 0.0)
    print(f"You are {you}.")
    env.reset(seed=seed)
    for player in env.agent_iter():
        observation, reward, terminated, truncated, info = env.last()
        returns[player] += reward
        if hasattr(env, "action_masks") and not (terminated or truncated):
            mask = env.action_masks()
            info = {"action_mask": mask[player] if isinstance(mask, dict) else mask}
        if terminated or truncated:
            action = None
            if player == you:
                print(f"\n{show(env, observation)}")
        elif player == you:
            action = ask(env, player, observation, info)
        else:
            action = agent.act({player: observation}, {player: info}, deterministic)[player]
            print(f"{player} plays {action}.")
        env.step(action)
    yours, best = returns.pop(you), max(returns.values(), default=0)
    print(f"You {'win' if yours > best else 'lose' if yours < best else 'draw'}, with a return of {yours:g}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="the env that it names is imported, so use one that you trust")
    parser.add_argument("--seat", type=int, default=0, help="your place among the players, from 0")
    parser.add_argument("--sample", action="store_true", help="let it sample its moves even if its run was greedy")
    parser.add_argument("--seed", type=int, help="fixes the deal")
    options = parser.parse_args()
    try:
        play(options.checkpoint, options.seat, False if options.sample else None, options.seed)
    except (BadInput, OSError) as error:
        parser.error(str(error))
    except (EOFError, KeyboardInterrupt):
        print("\nYou left the game.")
