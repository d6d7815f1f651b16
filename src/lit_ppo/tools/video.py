"""Recording an episode as an MP4, with no display."""

import ctypes.util
import math
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper

from lit_ppo.envs.infos import five_values
from lit_ppo.envs.inspection import time_limit
from lit_ppo.envs.make import EnvMaker
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.evaluation import Referee, as_trained, play_episodes
from lit_ppo.runs.building import env_check
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.imports import require
from lit_ppo.support.seeding import seed_globals

MAX_STEPS = 10_000
SMALLEST_SIDE = 320  # smaller frames are enlarged by a whole factor, since players would blur them
HOW_TO_RENDER = 'For a video, data.env must take render_mode="rgb_array", and its render() must give an [H, W, 3] image'


class Video(NamedTuple):
    content: bytes  # of an MP4 file
    frames: int


def prepare() -> None:
    """Choose headless renderers. Call it before any env is made, since they pick a backend on import."""
    require("video", "imageio_ffmpeg")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        for backend in ("EGL", "OSMesa"):
            if ctypes.util.find_library(backend):
                os.environ.setdefault("MUJOCO_GL", backend.lower())


def record(referee: Referee, maker: EnvMaker, seed: int) -> Video:
    """Record one episode, played as in evaluation."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        with _recording(referee.policy, maker, path) as (envs, recorder):
            seed_globals(seed)
            rules = referee.rules.but(max_steps=min(referee.rules.horizon(time_limit(envs)), MAX_STEPS))
            play_episodes(replace(referee, rules=rules), envs, range(seed, seed + 1))
        return Video(path.read_bytes(), recorder.frames)


def check(policy: Policy, maker: EnvMaker) -> None:
    """Refuse an env that cannot be recorded. If no further env can be made, the first evaluation says so."""
    try:
        maker.make().close()
    except BadInput:
        return
    with _recording(policy, maker, path=None) as (envs, _):
        envs.reset(seed=0)


class _Recorder:
    """Captures a frame at the first reset and after each step, until the episode ends. It keeps none in memory.

    A wrapper of one env and a wrapper of a vector env share it. The latter records its first env.

    Args:
        path: Where to write the frames. With None they are only checked.
    """

    env: gym.Env | VectorEnv

    def __init__(self, env: gym.Env | VectorEnv, path: Path | None) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self.path = path
        self.frames = 0
        self._writer: Generator[None, np.ndarray | None, None] | None = None  # is sent each frame
        self.file = ExitStack()  # closing it completes the video
        self._is_done = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple:
        result = self.env.reset(seed=seed, options=options)
        if not self.frames:
            self._start(self._frame())
        return result

    def step(self, action: Any) -> tuple:
        result = five_values(self.env.step(action))
        if not self._is_done:
            self._add(self._frame())
            self._is_done = any(torch.as_tensor(flag).flatten()[0] for flag in result[2:4])
        return result

    def _start(self, frame: np.ndarray) -> None:
        import imageio_ffmpeg

        self._shape = frame.shape
        if self.path is not None:
            self._writer = imageio_ffmpeg.write_frames(
                str(self.path),
                size=(frame.shape[1], frame.shape[0]),
                fps=self.env.metadata.get("render_fps") or 30,
                quality=None,
                macro_block_size=2,
                ffmpeg_log_level="error",
                output_params=["-crf", "18", "-movflags", "+faststart"],
            )
            self.file.enter_context(closing(self._writer)).send(None)
        self._add(frame)

    def _add(self, frame: np.ndarray) -> None:
        if frame.shape != self._shape:
            raise BadInput(f"data.env: render() changed the size of its frames, at step {self.frames}.")
        if self._writer is not None:
            self._writer.send(frame)
        self.frames += 1

    def _frame(self) -> np.ndarray:
        try:
            frame: Any = self.env.render()
        except gym.error.DependencyNotInstalled as error:
            raise BadInput(f"data.env cannot be rendered: {error}") from error
        except Exception as error:
            raise BadInput(f"{HOW_TO_RENDER} ({one_line(error)}).") from error
        frame = frame[0] if isinstance(self.env, VectorEnv) and frame is not None else frame
        frame = frame.numpy(force=True) if isinstance(frame, torch.Tensor) else np.asarray(frame)
        frame = frame[..., None] if frame.ndim == 2 else frame
        if frame.ndim != 3 or frame.shape[-1] not in (1, 3, 4) or frame.dtype.kind not in "iu" or not frame.size:
            got = f"{frame.dtype} {list(frame.shape)}" if frame.ndim else repr(frame.item())[:40]
            raise BadInput(f"{HOW_TO_RENDER} of uint8, not {got}.")
        factor = math.ceil(SMALLEST_SIDE / max(frame.shape[:2]))
        frame = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).repeat(factor, 0).repeat(factor, 1)
        padding = [(0, side % 2) for side in frame.shape[:2]]  # H.264 needs even sides
        return np.ascontiguousarray(np.pad(frame, [*padding, (0, 0)], mode="edge"), np.uint8)


class _EnvRecorder(_Recorder, gym.Wrapper):
    env: gym.Env


class _VectorRecorder(_Recorder, VectorWrapper):
    env: VectorEnv


@contextmanager
def _recording(policy: Policy, maker: EnvMaker, path: Path | None) -> Iterator[tuple[VectorEnv, _Recorder]]:
    env = replace(as_trained(maker, policy), renders=True).make()
    recorder = _VectorRecorder(env, path) if isinstance(env, VectorEnv) else _EnvRecorder(env, path)
    with closing(EnvMaker(lambda: recorder, {}).vector(1, env_check(policy))) as envs, recorder.file:
        yield envs, recorder
