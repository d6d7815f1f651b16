"""A sweep as a SLURM job array, with one task for each run."""

import shlex
from pathlib import Path

from lit_ppo.tools.experiments.pool import LOG, Job

SCRIPT = """#!/bin/bash
#SBATCH --array=0-{last}{throttle}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={devices}
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

cd {directory} || exit 1
case "$SLURM_ARRAY_TASK_ID" in
{cases}
  *) echo "Submit this script with sbatch. It has the tasks 0 to {last}." >&2; exit 2 ;;
esac

mkdir -p -- "$run"
srun {program} fit "$@" >> "$run/{log}" 2>&1
status=$?
# The run has saved before its time limit, and the same task continues it.
if [ $status -eq 143 ]; then scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"; fi
exit $status
"""


def script(jobs: list[Job], program: list[str], nodes: int, devices: int, at_a_time: int | None) -> str:
    cases = (
        f"  {index}) run={shlex.quote(str(job.folder))}; set -- {shlex.join(job.arguments)} ;;"
        for index, job in enumerate(jobs)
    )
    return SCRIPT.format(
        last=len(jobs) - 1,
        throttle=f"%{at_a_time}" if at_a_time else "",
        nodes=nodes,
        devices=devices,
        directory=shlex.quote(str(Path.cwd())),
        cases="\n".join(cases),
        program=shlex.join(program),
        log=LOG,
    )
