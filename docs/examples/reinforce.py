"""Balance Gymnasium's CartPole with REINFORCE, until the recent episodes earn a given reward.

There is no dataset. A batch is the seed of an episode, and the step plays it and learns from it.
"""

import argparse
import itertools
from functools import partial
from typing import NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import fnloop as fl
from fnloop import Events, after, every

Env: TypeAlias = gym.Env[NDArray[np.float32], int]
DISCOUNT = 0.99


class Episode(NamedTuple):
    loss: Tensor
    reward: float


def play(env: Env, policy: nn.Module, seed: int) -> Episode:
    observations, actions, rewards = [], [], []
    observation, _ = env.reset(seed=seed)
    over = False
    while not over:
        observations.append(torch.tensor(observation))
        with torch.no_grad():
            actions.append(torch.multinomial(policy(observations[-1]).softmax(-1), 1))
        observation, reward, fell, timed_out, _ = env.step(int(actions[-1]))
        rewards.append(float(reward))
        over = fell or timed_out

    to_go = itertools.accumulate(reversed(rewards), lambda later, now: now + DISCOUNT * later)
    returns = torch.tensor(list(to_go)).flip(0)
    advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
    logits = policy(torch.stack(observations))
    surprise = nn.functional.cross_entropy(logits, torch.cat(actions), reduction="none")
    return Episode((surprise * advantages).mean(), sum(rewards))


def stop_at(goal: float, window: int) -> fl.Plan[object, Episode]:
    """Stop when the mean reward of the last `window` episodes reaches the goal."""
    solved = fl.Stop(f"the last {window} episodes earned {goal:g} or more on average")
    full_window = Events.ITERATION_COMPLETED(after(window - 1))
    return fl.plan(
        fl.smoothed("reward", window=window),
        fl.on(full_window, lambda moment: solved if moment.metrics["reward"] >= goal else None),
    )


def main() -> fl.Result:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reward", type=float, default=475, help="the goal; at most 500")
    parser.add_argument("--window", type=int, default=20, help="episodes to average over")
    parser.add_argument("--episodes", type=int, default=3_000, help="give up after this many")
    parser.add_argument("--out", default="runs/reinforce", help="for the checkpoints")
    args = parser.parse_args()

    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    with gym.make("CartPole-v1") as env:
        env.reset(seed=0)  # This creates its generator, for a checkpoint to restore.
        step = fl.train_step(partial(play, env, policy), policy, optimizer)
        trainer = fl.Loop(step).using(stop_at(args.reward, args.window), fl.progress("reward"))
        often = Events.ITERATION_COMPLETED(every(100))
        saving = fl.checkpoint(args.out, resume=True, when=often)
        result = trainer.run(itertools.count(), saving, iterations=args.episodes)
    print(f"Ended after {result.iteration} episodes: {result.reason}.")
    return result


if __name__ == "__main__":
    main()
