#!/bin/sh
# Kaggle's Avazu files, gzipped or not, to an id,click submission.
# Usage: run.sh train.gz test.gz submission.csv [more options for ctr train]
set -eu
[ $# -ge 3 ] || { grep "^# Usage" "$0" | cut -c3- >&2; exit 2; }
train=$1 test=$2 submission=$3
shift 3

ctr train "$train" --spec "$(dirname "$0")/spec.toml" -o "$submission.ctr" "$@"
ctr predict "$submission.ctr" "$test" --id id --name click -o "$submission"
