"""Rewrites a copy of each listed repository, verifies its entry script, and prints the verdict or the reason for none.

    python benchmarks/verify_corpus.py CHECKOUTS LIST.tsv --python EXE [--only WORD ...] [--logs DIR]

LIST.tsv has the columns `repo` (owner/name) and `entry`. The checkout of owner/name is CHECKOUTS/owner+name.
EXE needs torchvision and the repositories' other imports. No dataset is needed: see verify_setups.py.
"""

import argparse
import csv
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from ddpmigrate.verify import Settings, Verdict, render, verify
from ddpmigrate.verify.verdict import Weight

SETUPS = Path(__file__).resolve().with_name("verify_setups.py")
ARGUMENTS = {
    "examples": "--dummy -a resnet18 -b 8",
    "SupContrast": "--model resnet18 --batch_size 8",
    "pytorch-template": "-c config.json",
    "ViT-pytorch": "--name run --model_type ViT-B_32 --img_size 64 --train_batch_size 8 --eval_every 2 --fp16",
    "pytorch-deeplab-xception": "--backbone mobilenet --gpu-ids 0,1 --base-size 65 --crop-size 65 --batch-size 4",
    "PSMNet": "--maxdisp 16",
    "pytorch-ddpm": "--train --parallel --ch 32 --T 4 --batch_size 8 --sample_size 4 --save_step 4 --sample_step 4",
    "swav": "--arch resnet50 --size_crops 64 --batch_size 4 --sync_bn apex --syncbn_process_group_size 2",
    "RAFT": "--stage chairs --small --iters 2 --image_size 128 128 --batch_size 4",
    "TransUNet": "--n_gpu 2 --batch_size 2 --img_size 64 --vit_name R50-ViT-B_16",
    "pytorch-retinanet": "--dataset csv --csv_train boxes.csv --csv_classes classes.csv --depth 18",
    "transformer-xl": "--cuda --multi_gpu --data text --dataset enwik8 --n_layer 2 --n_head 2 --d_head 8 --d_model 16"
    " --d_inner 32 --batch_size 4 --tgt_len 8 --eval_tgt_len 8 --mem_len 8 --max_step 12 --eval-interval 6",
    "Autoformer": "--is_training 1 --model_id run --model Autoformer --data custom --root_path . --data_path series.csv"
    " --seq_len 24 --label_len 12 --pred_len 12 --d_model 16 --d_ff 16 --use_multi_gpu --devices 0,1 --itr 1",
    "FixMatch-pytorch": "--amp --batch-size 2 --mu 1 --eval-step 2 --total-steps 6 --seed 1",
    "CMC": "--data_folder data --model_path models_out --tb_path board --batch_size 8 --nce_k 16 --view YCbCr",
    "distributed-pytorch": "data -a resnet18 -b 4 --opt-level O1",
    "DeepLabV3Plus-Pytorch": "--gpu_id 0,1 --crop_size 65 --batch_size 4 --crop_val --val_interval 4 --total_itrs 8",
    "open-reid": "-d viper -a resnet18 -b 8 --num-instances 2 --height 64 --width 32 --data-dir data --logs-dir logs",
    "pix2pixHD": "--gpu_ids 0,1 --batchSize 2 --loadSize 64 --ngf 4 --ndf 4 --no_vgg_loss --no_html",
    "SRFBN_CVPR19": "-opt small.json",
    "style-based-gan-pytorch": "faces --max_size 8",
    "human-pose-estimation.pytorch": "--cfg small.yaml --gpus 0,1",
    "ssd.pytorch": "--batch_size 4",
    "GPT2-Chinese": "--device 0,1 --model_config small.json --raw --raw_data_path texts.json --num_pieces 2 --stride 8"
    " --min_length 1 --epochs 2 --batch_size 4 --warmup_steps 2",
    "BERT-NER-Pytorch": "--task_name cner --data_dir texts --model_type bert --model_name_or_path bert --output_dir out"
    " --do_train --do_eval --do_predict --overwrite_output_dir --per_gpu_train_batch_size 2 --num_train_epochs 2"
    " --logging_steps 0 --save_steps 4 --fp16",
    "deep-text-recognition-benchmark": "--train_data words --valid_data words --batch_size 4 --num_iter 8"
    " --valInterval 4 --Transformation None --FeatureExtraction VGG --SequenceModeling BiLSTM --Prediction Attn"
    " --output_channel 32 --hidden_size 16",
    "BERT-pytorch": "-c pairs.txt -t pairs.txt -v words.pickle -o model -hs 16 -l 1 -a 2 -b 8 -e 2",
    "stylegan2-pytorch": "--image_size 16 --network_capacity 2 --batch_size 4 --gradient_accumulate_every 2"
    " --num_train_steps 5 --num_image_tiles 2 --fp16",
    "glow-tts": "-c small.json -m run",
    "tacotron2": "-o out -l logs",
    "FastSpeech2": "-p config/LJSpeech/preprocess.yaml -m config/LJSpeech/model.yaml -t config/LJSpeech/train.yaml",
}


def reason(verdict: Verdict) -> str:
    decisive = (finding for finding in verdict.findings if finding.weight is not Weight.NOTE)
    return next((f"{finding.where} {finding.message}"[:170] for finding in decisive), f"{len(verdict.steps)} steps")


def try_checkout(checkout: Path, entry: str, options: argparse.Namespace) -> tuple[str, str]:
    name = checkout.name.split("+")[1]
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "migrated")
        shutil.copytree(checkout, copy, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        (copy / ".git").mkdir()  # marks the root
        command = [sys.executable, "-I", "-m", "ddpmigrate", "rewrite", entry]
        if subprocess.run(command, cwd=copy, capture_output=True).returncode:
            return "not migrated", ""
        os.environ["VERIFY_REPOSITORY"] = name
        arguments = tuple(shlex.split(ARGUMENTS.get(name, "")))
        settings = Settings(
            arguments, python=options.python, device=options.device, setup=SETUPS, timeout=options.timeout
        )
        verdict = verify(checkout / entry, copy / entry, settings, Path.cwd())
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
        (options.logs / f"{name}.txt").write_text(render(verdict, "text"))
    return verdict.outcome, reason(verdict)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("list", type=Path)
    parser.add_argument("--python", required=True)
    parser.add_argument("--only", nargs="+", default=[""], help="repositories whose names hold one of these words")
    parser.add_argument("--logs", type=Path, help="an existing folder for the full verdicts")
    parser.add_argument("--timeout", type=float, default=180)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    with options.list.open(encoding="utf-8-sig", newline="") as file:
        rows = [
            row for row in csv.DictReader(file, delimiter="\t") if any(each in row["repo"] for each in options.only)
        ]
    outcomes: Counter[str] = Counter()
    for row in rows:
        start = time.monotonic()
        outcome, why = try_checkout(options.checkouts.resolve() / row["repo"].replace("/", "+"), row["entry"], options)
        outcomes[outcome] += 1
        print(f"{row['repo']:<42} {outcome:<13} {time.monotonic() - start:4.0f} s  {why}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(bool(outcomes["different"]))


if __name__ == "__main__":
    sys.exit(main())
