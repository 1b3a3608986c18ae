#!/usr/bin/env bash
# Train on a timed log of requests, and score the rows that follow it in three ways: frozen, with the counts
# of impressions running on, and learning each label ten minutes late. The label column is `click`.
# Usage: run.sh train.csv test.csv model.ctr [more options for ctr train, such as --slate impression_id]
set -euo pipefail
[ $# -ge 3 ] || { grep "^# Usage" "$0" | cut -c3- >&2; exit 2; }

ctr train "$1" --label click -o "$3" "${@:4}" >&2
ctr evaluate "$3" "$2"
ctr evaluate "$3" "$2" --live
ctr replay "$3" "$2" --delay 10m
