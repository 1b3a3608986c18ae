#!/usr/bin/env bash
# From a folder's impressions.csv, clicks.csv and sales.csv to its click.ctr and conversion.ctr. Each file has
# `impression_id` and `time`, and the impressions have the features too. Both models score an impression: the
# chance of a click, and of a sale within the horizon if it is clicked. Their product is the chance of a sale.
# Usage: run.sh FOLDER HORIZON [more options for ctr train], as in: run.sh logs 7d
set -euo pipefail
[ $# -ge 2 ] || { grep "^# Usage" "$0" | cut -c3- >&2; exit 2; }
recipe=$(cd "$(dirname "$0")" && pwd)
cd "$1"

ctr train "$recipe/clicks.sql" --label click -o click.ctr "${@:3}"
ctr train "$recipe/sales.sql" --converted-at converted_at --horizon "$2" -o conversion.ctr "${@:3}"
