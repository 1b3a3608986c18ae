#!/bin/sh
# Kaggle's Criteo files to an Id,Predicted submission.
# Usage: run.sh train.txt test.txt submission.csv [more options for ctr train]
set -eu
[ $# -ge 3 ] || { grep "^# Usage" "$0" | cut -c3- >&2; exit 2; }
train=$1 test=$2 submission=$3
shift 3

ctr train "$train" --spec "$(dirname "$0")/spec.toml" -o "$submission.ctr" "$@"
ctr predict "$submission.ctr" "$test" --id Id --first-id 60000000 --name Predicted -o "$submission"
