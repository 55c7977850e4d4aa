#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# resume_test.sh PROGRAM LAUNCHER...: a run that is stopped on one grid and resumed on others ends
# in the same checkpoint as an unbroken one on one process. LAUNCHER takes the number of ranks.
set -euo pipefail

program=$1
shift
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

"$program" --checkpoint "$folder/unbroken"
"$@" 8 "$program" --checkpoint "$folder/run" --stop-at 3 | grep '^2 x 2 x 2 blocks'
"$@" 3 "$program" --checkpoint "$folder/run" --stop-at 6 | grep '^3 x 1 x 1 blocks, from evaluation 3$'
"$@" 2 "$program" --checkpoint "$folder/run" --picture "$folder/slice.svg"
cmp "$folder/unbroken/checkpoint-000001.h5" "$folder/run/checkpoint-000003.h5"
grep -q 'recovered in [0-9]* evaluations' "$folder/slice.svg"
