#!/usr/bin/env bash
# Kaggle's TalkingData files to a submission.
# Usage: run.sh train.csv test.csv SUBMISSION.csv [options of ctr train]
set -euo pipefail
[ $# -ge 3 ] || { grep "^# Usage" "$0" | cut -c3- >&2; exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
ln -s "$(realpath "$1")" "$work/train.csv"
ln -s "$(realpath "$2")" "$work/test.csv"
out=$(realpath "$3")
for part in train test; do
    echo "SET VARIABLE part = '$part';" | cat - "$(dirname "$0")/features.sql" >"$work/$part.sql"
done

cd "$work"
ctr train train.sql --label is_attributed --ignore click_id --categorical app,device,os,channel \
    --metric auc -o model.ctr "${@:4}"
ctr predict model.ctr test.sql --id click_id --name is_attributed -o "$out"
