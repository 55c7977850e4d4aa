#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# unseen_save_test.sh PROGRAM INSPECT: the program's save ends before it exits, or fails it.
set -euxo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$1"
"$2" --verify unseen.h5

status=0
(trap '' XFSZ && ulimit -f 10000 && exec "$1") >output 2>errors || status=$?
((status == 1))
grep -F 'File too large' errors
grep -Fx 'the end' output
