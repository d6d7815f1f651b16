"""`doctor`: checking an env and a config before a long run."""

import logging
import textwrap
from argparse import Namespace
from collections import Counter
from functools import partial

from lit_ppo.cli.classes import RunClasses
from lit_ppo.cli.fit import Fit, fit
from lit_ppo.support.errors import plural
from lit_ppo.tools.doctor.examine import examine

log = logging.getLogger(__name__)


def doctor(options: Namespace, classes: RunClasses) -> int:
    return fit(options.rest, classes, instead=partial(_show_findings, options))


def _show_findings(options: Namespace, built: Fit) -> int:
    levels = Counter[str]()
    wrap = textwrap.TextWrapper(96, break_on_hyphens=False, break_long_words=False).wrap
    for level, topic, text, advice in examine(built.model, built.datamodule, options.steps, options.seconds):
        levels[level] += 1
        lines = f"{text}\n-> {advice}" if advice else text
        log.info(f"{level:9}{topic:14}" + f"\n{'':23}".join(part for line in lines.splitlines() for part in wrap(line)))
    counts = [plural(levels[level], level) for level in ("problem", "warning") if levels[level]]
    log.info(f"\nFound {' and '.join(counts)}." if counts else "\nReady to train.")
    return int(levels["problem"] > 0)
