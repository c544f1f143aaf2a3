import subprocess

import pytest

from codemods import Options, ProgramReport
from ddpmigrate.launch import migrate_launchers
from tests.cli.support import snapshot, write

TORCHRUN = "torchrun --standalone --nproc_per_node=gpu"
PROGRAMS = [
    ProgramReport("train.py", "migrated", "torchrun -- train.py", True),
    ProgramReport("pkg/__main__.py", "migrated", "torchrun -m -- pkg", True),
    ProgramReport("was_ddp.py", "migrated", "torchrun -- was_ddp.py", False),
    ProgramReport("amp_only.py", "migrated", "python amp_only.py", False),
    ProgramReport("blocked.py", "needs-person", "torchrun -- blocked.py", True),
]
SOURCES = [*(program.entry for program in PROGRAMS), "pretrain.py", "other/train.py"]


def migrate(text, path="scripts/run.sh", **options):
    data = text.encode("latin-1")
    changes, findings = migrate_launchers({path: data}, PROGRAMS, SOURCES, Options(**options))
    return changes.get(path, data).decode("latin-1"), [(item.code, item.line, item.fixed) for item in findings]


@pytest.mark.parametrize(
    "text",
    [
        "python pretrain.py",
        "python amp_only.py",
        "python was_ddp.py",
        "python blocked.py",
        "python other/train.py",
        "python pretrain.py --copy train.py",
        "cd other && python train.py",
        "cd other\npython train.py",
        "# python train.py",
        "echo python train.py",
        "cp train.py $OUT",
        "torchrun --nproc_per_node=2 train.py",
        "python -m torch.distributed.run train.py",
        "CUDA_VISIBLE_DEVICES=3 python train.py",
        "CUDA_VISIBLE_DEVICES= python train.py",
        "python train.py  # ddpmigrate: ignore[RUN501]",
        "# ddpmigrate: ignore[RUN501, RUN502] on purpose\nmpirun python train.py \\\n --lr 1",
    ],
)
def test_left_alone(text):
    assert migrate(text) == (text, [])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("python train.py", f"{TORCHRUN} -- train.py"),
        ('python3.10 -u "./train.py" --n 1 "$@" | tee log', f'{TORCHRUN} -- "./train.py" --n 1 "$@" | tee log'),
        ("python ../train.py --device cuda", f"{TORCHRUN} -- ../train.py --device cuda"),
        ("python train.py --per_gpu_batch_size 8", f"{TORCHRUN} -- train.py --per_gpu_batch_size 8"),
        ("A=1 python -W ignore -u train.py", f"A=1 PYTHONWARNINGS=ignore {TORCHRUN} -- train.py"),
        (
            "nohup python -Wignore -W error::X train.py",
            f"nohup env PYTHONWARNINGS=ignore,error::X {TORCHRUN} -- train.py",
        ),
        ("python -m pkg", f"{TORCHRUN} -m -- pkg"),
        ("nohup python train.py > log 2>&1 &", f"nohup {TORCHRUN} -- train.py > log 2>&1 &"),
        ("if true; then\n\tpython train.py \\\n\t -a\nfi", f"if true; then\n\t{TORCHRUN} -- train.py \\\n\t -a\nfi"),
        ("(cd other; ls)\npython train.py", f"(cd other; ls)\n{TORCHRUN} -- train.py"),
        ("# caf\xe9\r\npython train.py\r\n", f"# caf\xe9\r\n{TORCHRUN} -- train.py\r\n"),
        ("\xef\xbb\xbfpython train.py", f"\xef\xbb\xbf{TORCHRUN} -- train.py"),
        ("CUDA_VISIBLE_DEVICES=$1 python train.py", f"CUDA_VISIBLE_DEVICES=$1 {TORCHRUN} -- train.py"),
        (
            "CUDA_VISIBLE_DEVICES='2,3' python train.py --gpu-ids 0,1",
            "CUDA_VISIBLE_DEVICES='2,3' torchrun --standalone --nproc_per_node=2 -- train.py --gpu-ids 0,1",
        ),
        (
            "python -m torch.distributed.launch --nproc_per_node $N --use_env --master_port=1 was_ddp.py -a",
            "torchrun --nproc_per_node $N --master_port=1 -- was_ddp.py -a",
        ),
        ("python -m torch.distributed.launch --use_env -m pkg", "torchrun -m -- pkg"),
        ("#SBATCH --gres=gpu:4\npython train.py", f"#SBATCH --gres=gpu:4\n{TORCHRUN} -- train.py"),
        ("#SBATCH -N 1\nsrun --label python train.py", f"#SBATCH -N 1\nsrun --label {TORCHRUN} -- train.py"),
    ],
)
def test_rewritten(before, after):
    new, findings = migrate(before)
    assert new == after
    assert [(code, fixed) for code, _, fixed in findings] == [("RUN501", True)]
    assert migrate(after) == (after, [])
    subprocess.run(["bash", "-n"], input=after.encode("latin-1"), check=True)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("$PYTHON train.py", 1),
        ("/opt/env/bin/python train.py", 1),
        ("./train.py", 1),
        ("python -O train.py", 1),
        ("python $ROOT/train.py", 1),
        ("python train.py --gpus 0 1", 1),
        ("python train.py --device=cpu", 1),
        ("mpirun -n 4 python train.py", 1),
        ('bash -c "python train.py"', 1),
        ('\nCMD="python train.py"\n$CMD', 2),
        ("sbatch <<END\n#!/bin/sh\npython train.py\nEND\n", 3),
        ("#SBATCH --ntasks-per-node=8\nsrun python train.py", 2),
        ("srun -N2 python train.py", 1),
        ("cd $WORK\npython train.py", 2),
        ("python -m torch.distributed.launch $OPTIONS was_ddp.py", 1),
        ("python -m torch.distributed.launch $OPTIONS train.py", 1),
        ("$PYTHON -m pkg", 1),
    ],
)
def test_reported(text, line):
    assert migrate(text) == (text, [("RUN502", line, False)])


def test_a_script_beside_another_entry_of_that_name():
    assert migrate("python train.py", "other/run.sh") == ("python train.py", [])


def test_ignoring_the_code_drops_the_edit():
    assert migrate("python train.py", ignore=("RUN501",)) == ("python train.py", [])


def test_launchers_follow_their_entry_wherever_they_are(run, engine):
    write({"train.py": "OLD", "jobs/a.slurm": "python train.py\n"})
    assert "jobs/a.slurm:1:1: RUN501" in run("check", "train.py").out
    run("rewrite", "train.py")
    assert snapshot() == {"train.py": b"NEW", "jobs/a.slurm": f"{TORCHRUN} -- train.py\n".encode()}
