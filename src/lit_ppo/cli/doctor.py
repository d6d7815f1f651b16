"""Check an env and a config before a long run, by stepping the env with an untrained policy.

It writes no files, and takes the options of `fit`, such as --config FILE or --data.env ID.
The exit code is 1 if it finds a problem.
"""

import logging
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any

from lit_ppo.cli.options import FIT_OPTIONS, Options
from lit_ppo.support.errors import plural
from lit_ppo.tools.doctor import Finding

log = logging.getLogger(__name__)


def doctor(arguments: list[str], model_class: Any, datamodule_class: Any) -> int:
    parser = Options("doctor", __doc__)
    parser.add_count("--steps", 5000, "How many steps to take in each env, or four times as many if no episode ends.")
    parser.add_count("--seconds", 30, "Stop taking those steps after this many seconds.")
    options, rest = parser.read(arguments, others=FIT_OPTIONS)

    from lit_ppo.cli.fit import Fit, fit
    from lit_ppo.tools.doctor.examine import examine

    def check(built: Fit) -> int:
        return _show(examine(built.model, built.datamodule, options.steps, options.seconds))

    return fit(rest, model_class, datamodule_class, instead=check)


def _show(findings: Iterable[Finding]) -> int:
    levels, wrap = Counter[str](), textwrap.TextWrapper(96, break_on_hyphens=False, break_long_words=False).wrap
    for level, topic, text, advice in findings:
        levels[level] += 1
        lines = f"{text}\n-> {advice}" if advice else text
        log.info(f"{level:9}{topic:14}" + f"\n{'':23}".join(part for line in lines.splitlines() for part in wrap(line)))
    counts = [plural(levels[level], level) for level in ("problem", "warning") if levels[level]]
    log.info(f"\nFound {' and '.join(counts)}." if counts else "\nReady to train.")
    return int(levels["problem"] > 0)
