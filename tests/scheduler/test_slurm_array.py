"""configs/slurm_array.sh, with the variables that Slurm would set."""

import os
import subprocess
import sysconfig

from support import BERT, ROOT, read, texts, write_lines

import tokenmill


def run_task(index, *arguments):
    """As the only task of its submission."""
    slurm = {
        "SLURM_ARRAY_TASK_ID": str(index),
        "SLURM_ARRAY_TASK_MIN": str(index),
        "SLURM_ARRAY_TASK_COUNT": "1",
        "SLURM_CPUS_PER_TASK": "1",
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
    }
    command = ["bash", ROOT / "configs/slurm_array.sh", *arguments]
    return subprocess.run(command, env=os.environ | slurm, capture_output=True, text=True)


def test_shares_that_are_submitted_alone_make_one_output(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", texts(40))
    job = tmp_path / "job.toml"
    job.write_text(f'task = "embed"\ninput = ["a.txt"]\nmodel = "{BERT}"\noutput = "out"\n')
    for index, is_last in ((1, False), (2, True)):
        done = run_task(index, "2", job, "--shard-rows", "5")
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "out/_SUCCESS").exists() == is_last
    assert read(tmp_path / "out") == tokenmill.embed(corpus, BERT).table


def test_the_count_of_shares_is_required():
    done = run_task(0, "job.toml")
    assert (done.returncode, "count of shares" in done.stderr) == (2, True)
