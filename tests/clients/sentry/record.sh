# shellcheck shell=bash
# record NAME COMMAND... runs one case of a test, and keeps results/NAME.{out,err,status}.
mkdir -p results
record() {
    local name=$1 start=$SECONDS
    shift
    "$@" >"results/$name.out" 2>"results/$name.err"
    echo $? >"results/$name.status"
    echo "$name: $((SECONDS - start)) s"
}
