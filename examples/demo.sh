#!/usr/bin/env bash
# Packs a real MoE model, serves it with a quarter of its experts in RAM, and asks it a question.
#
#   examples/demo.sh [QUESTION]
#
# The first run downloads 2.7 GB and keeps the packed model, 1.4 GB, in the state folder: see `colibrid models list`.
set -euo pipefail

model=ibm-granite/granite-3.1-1b-a400m-instruct
question=${1:-Why is the sky blue? Answer in three sentences.}
folder=$(mktemp -d)
socket=$folder/demo.sock

echo "== Starting the daemon on $model, with 8 of each layer's 32 experts in RAM"
colibrid serve --model "$model" --cap 8 --socket "$socket" &
daemon=$!
trap 'kill "$daemon" 2>/dev/null && wait "$daemon"; rm -rf "$folder"' EXIT

until [[ -S $socket ]]; do
    kill -0 "$daemon" 2>/dev/null || exit 1 # it has said why
    sleep 0.1
done
colibrid status --socket "$socket" >/dev/null # returns once the model is packed and loaded

echo "== $question"
colibrid ask --socket "$socket" --no-stdin --temp 0 --max-tokens 200 --stat "$question"
echo "== STAT gives: tokens, tokens per second, cache hit %, RSS in GB, prompt tokens, 1 if cut short"

echo "== Stopping the daemon"
kill "$daemon"
wait "$daemon"
