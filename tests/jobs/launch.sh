#!/bin/bash
# What a cluster's job script does: a trap, a scratch folder, a pipeline, two ranks, a wait.
set -eo pipefail
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
ulimit -l unlimited
cd "$logs"
ibv_devices | grep -c "$1"
ibv_rc_pingpong -d "$1" -g 1 -n 10 -p 7112 >server.log &
server=$!
for _ in {1..100}; do
    sleep 1
    ibv_rc_pingpong -d "$1" -g 1 -n 10 -p 7112 192.0.2.1 >client.log && break
done
wait $server
grep iters server.log client.log
