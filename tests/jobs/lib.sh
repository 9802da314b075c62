# shellcheck shell=bash disable=SC2034
# Sourced by each job. Run a job as root in tests/vm/run-in-linux-vm -n 1; status 0 means that it worked.
#   UNDER    words put before each program (empty: native), e.g. "pinfork-sentry --devices host --share-host --"
#   LIMIT    seconds for each program
#   CONDA    prefix with conda-forge's ucx, libfabric, openmpi;  TORCH  prefix with pytorch-cpu
#   MPI_FORK mpi_fork.c, compiled against that openmpi
set -u
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
read -ra under <<<"${UNDER:-}"
ADDRESS=192.0.2.1 DEVICE=${DEVICE:-rxe0}
run() { timeout -k 2 "${LIMIT:-120}" "${under[@]}" "$@"; }
listens_tcp() { grep -qs ":$(printf %04X "$1") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; }
listens_cm() { rdma resource show cm_id | grep -q "LISTEN.*:$1\b"; }
# pair tcp|cm PORT SERVER... --- CLIENT...
pair() {
    local kind=$1 port=$2 server=() pid
    shift 2
    while [[ $1 != --- ]]; do server+=("$1"); shift; done
    shift
    run "${server[@]}" &
    pid=$!
    until "listens_$kind" "$port"; do
        kill -0 $pid 2>/dev/null || { wait $pid; echo "the server ended with $? before it listened" >&2; return 1; }
        sleep 0.5
    done
    run "$@" || { local status=$?; ps -o pid= --ppid $pid | xargs -r kill; wait $pid; return $status; }
    wait $pid
}
