#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# resume_test.sh DATA DEMO [LAUNCHER...]: a run that resumes from where SIGUSR1 saved it ends in the
# same checkpoint as an unbroken one, and goes on under LAUNCHER.
set -euo pipefail

data=$1
folder=$(mktemp -d)
demo=("$2" --data "$folder" --checkpoint "$folder/run")
shift 2
trap 'rm -rf "$folder"' EXIT

# The test set stands in for the larger training set.
labels=$folder/train-labels-idx1-ubyte.gz
ln -s "$data"/t10k-* "$folder"
ln -s "$data/t10k-images-idx3-ubyte.gz" "$folder/train-images-idx3-ubyte.gz"

# The demo waits at this pipe, so the signal reaches it before its first step.
mkfifo "$labels"
"${demo[@]}" --epochs 1 &
{ kill -USR1 $! && cat "$data/t10k-labels-idx1-ubyte.gz"; } >"$labels"
wait $!
ln -sf "$data/t10k-labels-idx1-ubyte.gz" "$labels"
mv "$folder/run/checkpoint-000002.h5" "$folder/unbroken.h5"

"${demo[@]}" --epochs 1 | tee "$folder/log"
grep -q '^resumed from .* at epoch 1, sample 128$' "$folder/log"
cmp "$folder/unbroken.h5" "$folder/run/checkpoint-000002.h5"

"$@" "${demo[@]}" --epochs 2 | tee "$folder/log"
grep -q '^resumed from .* at epoch 2, sample 0$' "$folder/log"
test -f "$folder/run/checkpoint-000003.h5"
