#!/usr/bin/env bash
# What the methods learn on public data: learning.sh DATA OUT [reward] [dpo] [chain] [gsm8k]
# DATA holds hh-rlhf/harmless-base-test.jsonl.gz, gsm8k/train.jsonl and gsm8k/test.jsonl.
set -eu
data=$1 out=$2
shift 2
model=HuggingFaceTB/SmolLM2-135M-Instruct
mkdir -p "$out"

hh_rows() {
    gzip -dc "$data/hh-rlhf/harmless-base-test.jsonl.gz" | sed -n "$1,$2p" > "$out/hh-$1-$2.jsonl"
    echo "$out/hh-$1-$2.jsonl"
}

for task in "$@"; do
    case $task in
    reward | dpo)
        preferent "$task" --model $model --data "$(hh_rows 1 1812)" --eval-data "$(hh_rows 1813 2312)" \
            --out "$out/$task"
        ;;
    chain)
        held_out=$(hh_rows 2249 2312)
        preferent sft --model $model --data "$(hh_rows 1 96)" --eval-data "$held_out" --out "$out/chain-sft"
        preferent reward --model "$out/chain-sft" --data "$(hh_rows 97 496)" --eval-data "$held_out" \
            --out "$out/chain-reward"
        preferent ppo --model "$out/chain-sft" --reward "$out/chain-reward" --data "$(hh_rows 497 1812)" \
            --eval-data "$held_out" --batch-size 8 --max-new-tokens 32 --max-steps 40 --out "$out/chain-ppo"
        ;;
    gsm8k)
        head -n 128 "$data/gsm8k/test.jsonl" > "$out/gsm8k-test.jsonl"
        preferent grpo --model $model --data "$data/gsm8k/train.jsonl" --eval-data "$out/gsm8k-test.jsonl" \
            --reward math --max-new-tokens 192 --max-steps 8 --out "$out/gsm8k"
        ;;
    esac
done
