"""Recording an episode as an MP4, with no display."""

import ctypes.util
import math
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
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

Writer = Generator[None, np.ndarray | None, None]  # is sent each frame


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


class Recorder:
    """Captures a frame at the first reset and after each step, until the episode ends. It keeps none in memory.

    Args:
        path: Where to write them. With None they are only checked.
    """

    def __init__(self, env: gym.Env | VectorEnv, path: Path | None) -> None:
        self.env = env
        self.path = path
        self.frames = 0
        self._is_done = False
        self._shape: tuple[int, ...] = ()
        self._writer: Writer | None = None

    def capture(self, is_last: bool = False) -> None:
        if self._is_done:
            return
        frame = self._frame()
        if not self.frames:
            self._shape = frame.shape
            if self.path is not None:
                self._writer = _writer(self.path, frame, self.env.metadata.get("render_fps") or 30)
        if frame.shape != self._shape:
            raise BadInput(f"data.env: render() changed the size of its frames, at step {self.frames}.")
        if self._writer is not None:
            self._writer.send(frame)
        self.frames += 1
        self._is_done = is_last

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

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


class _Recording:
    """The part that a wrapper of one env and a wrapper of a vector env share. The latter records its first env."""

    env: gym.Env | VectorEnv

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.env)  # type: ignore[call-arg]
        self.recorder = recorder

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple:
        result = self.env.reset(seed=seed, options=options)
        if not self.recorder.frames:
            self.recorder.capture()
        return result

    def step(self, action: Any) -> tuple:
        result = five_values(self.env.step(action))
        self.recorder.capture(is_last=any(torch.as_tensor(flag).flatten()[0] for flag in result[2:4]))
        return result


class _RecordingEnv(_Recording, gym.Wrapper):
    env: gym.Env


class _RecordingVectorEnv(_Recording, VectorWrapper):
    env: VectorEnv


@contextmanager
def _recording(policy: Policy, maker: EnvMaker, path: Path | None) -> Iterator[tuple[VectorEnv, Recorder]]:
    env = replace(as_trained(maker, policy), renders=True).make()
    recorder = Recorder(env, path)
    wrapped = _RecordingVectorEnv(recorder) if isinstance(env, VectorEnv) else _RecordingEnv(recorder)
    with closing(EnvMaker(lambda: wrapped, {}).vector(1, env_check(policy))) as envs, closing(recorder):
        yield envs, recorder


def _writer(path: Path, frame: np.ndarray, fps: float) -> Writer:
    import imageio_ffmpeg

    size = (frame.shape[1], frame.shape[0])
    options = ["-crf", "18", "-movflags", "+faststart"]
    writer = imageio_ffmpeg.write_frames(
        str(path), size, fps=fps, quality=None, macro_block_size=2, ffmpeg_log_level="error", output_params=options
    )
    writer.send(None)
    return writer
