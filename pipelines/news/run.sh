#!/usr/bin/env bash
# Train on a news log with each article's recent activity, and evaluate on the rows that follow it.
# The files have the columns click, time, user_id and article_id, and any others.
# Usage: run.sh train.csv test.csv model.ctr [more options for ctr train]
set -euo pipefail
[ $# -ge 3 ] || { grep "^# Usage" "$0" | cut -c3- >&2; exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
ln -s "$(realpath "$1")" "$work/train.csv"
ln -s "$(realpath "$2")" "$work/test.csv"
out=$(realpath "$3")
for part in train test; do
    echo "SET VARIABLE part = '$part';" | cat - "$(dirname "$0")/activity.sql" >"$work/$part.sql"
done

cd "$work"
ctr train train.sql --label click --numeric shown_last_hour,shown_last_day,shown_to_user -o "$out" "${@:4}"
ctr evaluate "$out" test.sql --json
