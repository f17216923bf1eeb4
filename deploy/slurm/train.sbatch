#!/usr/bin/env bash
# Trains a job in one allocation: the server on its first node, and a worker in each task.
#
#   sbatch --ntasks 4 --cpus-per-task 8 --time 4:00:00 train.sbatch JOB OUT [WORKER COMMAND...]
#
# A PyTorch script needs no job file: train.sbatch OUT -- python train.py
#
# Every node must see OUT, and `accrual` on PATH. ACCRUAL_* variables give further flags.
# docs/slurm.md has the rest.
#
#SBATCH --job-name=accrual
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

say() { printf 'train.sbatch: %s\n' "$*" >&2; }

refuse() {
  say "error: $*"
  exit 2
}

# All the spellings that accrual takes.
is_on() { [[ ${1,,} =~ ^(true|t|yes|y|1)$ ]]; }

is_running() { kill -0 "$1" 2>/dev/null; }

# Slurm's SIGTERM reaches `sleep` too.
pause() { sleep 0.2 || true; }

# Makes a token unless the user has given one. Fills server_flags and client_variables.
make_credentials() {
  if is_on "${ACCRUAL_INSECURE:-}"; then
    client_variables+=(ACCRUAL_INSECURE=true)
    return
  fi
  if [[ -z ${ACCRUAL_TOKEN:-}${ACCRUAL_TOKEN_FILE:-} ]]; then
    (umask 077 && od -An -v -N32 -tx1 /dev/urandom | tr -d ' \n' >"$private/token")
    server_flags+=("--token-file=$private/token")
    client_variables+=("ACCRUAL_TOKEN_FILE=$private/token")
  fi
  if [[ -n ${ACCRUAL_TLS_CERT:-} && -z ${ACCRUAL_TLS_CA:-} ]]; then
    refuse "workers cannot verify ACCRUAL_TLS_CERT; set ACCRUAL_TLS_CA to its issuer's certificate"
  fi
}

# A requeued job has its first environment again, but must not discard its own work. It still
# overwrites if the folder holds the run from before its first start, which has an older job.yaml.
overwrite_only_once() {
  local first_start=$out/.slurm-$id.started
  # Slurm also requeues a job whose node failed before this script ran.
  if [[ ${SLURM_RESTART_COUNT:-0} == 0 || ! -e $first_start ]]; then
    touch "$first_start"
  elif [[ ! $out/job.yaml -ot $first_start ]]; then
    say "the job was requeued, so ACCRUAL_OVERWRITE no longer applies"
    unset ACCRUAL_OVERWRITE
  fi
}

# Prints the GPUs of this task, one on each line. Slurm shows a task all of the job's GPUs on its
# node, unless it has bound the task to some. An entry is whatever names the GPU in this task: the
# node's number, the number within a cgroup, or a UUID.
# shellcheck disable=SC2329  # It runs in the tasks.
gpus_of_task() {
  local bound=$1 gpus tasks rank=$SLURM_LOCALID
  IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
  IFS=, read -ra tasks <<<"$SLURM_GTIDS"
  if $bound; then rank=0 tasks=(0); fi
  # In blocks, since neighbours tend to share a socket. With too few GPUs, tasks share one.
  local first=$((rank * ${#gpus[@]} / ${#tasks[@]})) end=$(((rank + 1) * ${#gpus[@]} / ${#tasks[@]}))
  printf '%s\n' "${gpus[@]:first:end > first ? end - first : 1}"
}

# Runs a worker's command, and again whenever it has ended itself because its work hung.
# shellcheck disable=SC2329  # It runs in the tasks.
run_worker() {
  local code restarts=0
  # Slurm signals the command too, and would kill it if this process ended first.
  trap : TERM USR1 USR2
  # Like srun, it also finds a command in the current folder.
  if [[ -z $(type -P -- "$1") && -f $1 ]]; then set -- "./$1" "${@:2}"; fi
  while true; do
    code=0
    command -- "$@" || code=$?
    # The address is gone once the server is.
    if ((code != 62 || restarts++ >= ${ACCRUAL_MAX_RESTARTS:-3})) || [[ ! -e $ACCRUAL_SERVER_FILE ]]; then
      return "$code"
    fi
    say "a worker of task $SLURM_PROCID hung; starting another"
  done
}

# Takes the number of visible GPUs and a native worker's command, which by itself would use one.
# shellcheck disable=SC2329  # It runs in the tasks.
run_team() {
  local team=cuda:0 index word words=() previous=''
  for ((index = 1; index < $1; index++)); do team+=,$index; done
  for word in "${@:2}"; do
    if [[ $previous == --device && $word =~ ^(auto|cuda)$ ]]; then
      word=$team
    elif [[ $word =~ ^((.*\ )?--device[=\ ]+)(auto|cuda)([\ \;].*)?$ ]]; then
      word=${BASH_REMATCH[1]}$team${BASH_REMATCH[4]}
    fi
    words+=("$word")
    previous=$word
  done
  if [[ ${ACCRUAL_DEVICE:-auto} =~ ^(auto|cuda)$ ]]; then export ACCRUAL_DEVICE=$team; fi
  run_worker "${words[@]}"
}

# Runs the command once for each visible GPU, and returns the code of the last one that fails.
# shellcheck disable=SC2329  # It runs in the tasks.
run_on_each_gpu() {
  local gpu pid pids=() code=0
  # Slurm signals the commands too, and would kill them if this process ended first.
  trap : TERM
  for gpu in ${CUDA_VISIBLE_DEVICES//,/ }; do
    CUDA_VISIBLE_DEVICES=$gpu run_worker "$@" &
    pids+=($!)
  done
  # A signal that interrupts `wait` can lose the code. Only now, or the commands would ignore it too.
  trap '' TERM
  for pid in "${pids[@]}"; do wait "$pid" || code=$?; done
  return "$code"
}

# The start of each task of a job with GPUs. Takes whether Slurm has bound the task to its GPUs,
# whether the model is external, and the worker's command.
# shellcheck disable=SC2329  # It runs in the tasks.
run_task() {
  local bound=$1 external=$2 gpus
  shift 2
  if [[ -z ${CUDA_VISIBLE_DEVICES:-} ]]; then
    say "warning: Slurm gave task $SLURM_PROCID no GPU; ask for GPUs with --gres, also under --exclusive"
    run_worker "$@"
    return
  fi
  mapfile -t gpus < <(gpus_of_task "$bound")
  CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${gpus[*]}")
  say "task $SLURM_PROCID on $SLURMD_NODENAME has CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"
  if ((${#gpus[@]} == 1)); then
    run_worker "$@"
  elif $external || [[ $CUDA_VISIBLE_DEVICES == *MIG-* ]]; then
    # The Python client drives one GPU, and MIG instances cannot form a team.
    run_on_each_gpu "$@"
  else
    run_team "${#gpus[@]}" "$@"
  fi
}

# Fills srun_flags and launcher, so that the workers use all of the job's GPUs. Takes their command.
plan_gpus() {
  local bound=false external=false functions
  [[ -n ${CUDA_VISIBLE_DEVICES:-} ]] && is_on "${ASSIGN_GPUS:-true}" || return 0
  # Such numbers count among all the GPUs that Slurm shows. A lone cuda:0 fits any task's own too.
  if [[ "$* ACCRUAL_DEVICE=${ACCRUAL_DEVICE:-}" =~ (device|DEVICE)[=\ ]+[\"\']?cuda:([^0]|0,) ]]; then
    say "the workers name their own GPUs, so the script assigns none"
    return
  fi
  # Slurm numbers GPUs in this order, and CUDA by default does not.
  export CUDA_DEVICE_ORDER=${CUDA_DEVICE_ORDER:-PCI_BUS_ID}
  if [[ ${SLURM_GPU_BIND:-}${SLURM_TRES_BIND:-} =~ (map_gpu|mask_gpu|per_task): ]]; then
    bound=true
  else
    # `closest` and `single` go by the tasks' CPUs, and so can leave a GPU idle. Under `none`,
    # Slurm 22.05 does not tell a task which GPUs are the job's.
    unset SLURM_GPU_BIND
    if [[ ${SLURM_TRES_BIND:-} == *gpu* ]]; then unset SLURM_TRES_BIND; fi
    # This option implies `single`.
    if [[ ${SLURM_NTASKS_PER_GPU:-} == 1 ]]; then srun_flags+=(--gpu-bind=per_task:1); fi
    if [[ -n ${SLURM_GPUS_PER_TASK:-}${SLURM_NTASKS_PER_GPU:-} || ${SLURM_TRES_PER_TASK:-} == *gpu* ]]; then
      bound=true
    fi
  fi
  # Any other job is refused with this setting, before its data is read.
  if [[ -z $job ]] || accrual check --set model.external=true -- "$job" &>/dev/null; then
    external=true
  fi
  functions=$(declare -f say run_worker gpus_of_task run_team run_on_each_gpu run_task)
  launcher=(bash -c "$functions"$'\nrun_task "$@"' train.sbatch "$bound" "$external")
}

# As of the run's latest end.
updates() {
  grep -so '"updates": *[0-9]*' "$out/summary.json" | grep -o '[0-9]*$' || echo 0
}

all_running() { [[ -z $signal ]] && is_running "$server" && is_running "$workers"; }

# Prints `finished` or `stopped` if the run has ended. The folder cannot tell: it may hold an earlier
# run's summary, and a run that fails at its start writes none.
ending() {
  local status
  status=$(env "${client_variables[@]}" accrual status --json --connect-timeout=2 "$address" 2>/dev/null) || true
  if [[ $status =~ \"state\":\"(finished|stopped)\" ]]; then echo "${BASH_REMATCH[1]}"; fi
}

# The server outlasts its run, since a task that starts late would otherwise wait for it.
await_end() {
  local ended='' ask_at=$((SECONDS + 5))
  while [[ -z $ended ]] && all_running; do
    pause
    if ((SECONDS >= ask_at)); then
      ended=$(ending) || true
      ask_at=$((SECONDS + 5))
    fi
  done
  # The user's own program may have more to do with the model.
  if [[ $ended == finished ]] && grep -qsx '  external: true' "$out/job.yaml"; then
    while all_running; do pause; done
  fi
  while all_running && ((pauses_to_leave-- > 0)); do pause; done
}

# Workers hold nothing that needs saving. After a run's own end, they get 10 s to leave by themselves.
stop_workers() {
  [[ -n $workers ]] || return 0
  while (($1 != 75 && pauses_to_leave-- > 0)) && is_running "$workers"; do pause; done
  kill -TERM "$workers" 2>/dev/null || true
}

# Decides what becomes of a run that was interrupted. Sets code.
after_interruption() {
  local state preempted
  # A job that is no longer running was cancelled, which a requeue would undo, or is already requeued.
  read -r state preempted < <(squeue --noheader --jobs="$id" --Format=State,PreemptTime:40) ||
    state=RUNNING
  if [[ $signal == TERM || ! $state =~ ^(RUNNING|SIGNALING)$ ]]; then
    say "stopped; the run resumes from its checkpoint when it is requeued or submitted again"
    return
  elif [[ ${preempted:-} == [0-9]* ]]; then
    # During a grace time only the tasks get SIGTERM, and a job that exits then is not requeued.
    say "preempted"
  elif [[ $cause == workers ]]; then
    say "error: no worker is left; mend what they report above, and submit again to resume"
    code=1
    return
  elif [[ $cause == server ]]; then
    say "the server was interrupted; submit again to resume"
    return
  elif [[ $(updates) == "$updates_before" ]]; then
    say "error: the time ran out before the first update, so a requeue would not help; raise --time"
    return
  fi
  say "requeueing"
  scontrol requeue "$id" || say "error: Slurm did not requeue the job; submit it again to resume"
}

if [[ ${2:-} == -- ]] && (($# > 2)); then set -- '' "$1" "${@:3}"; fi
(($# >= 2)) && [[ $2 != -- ]] ||
  refuse "usage: sbatch [OPTIONS] train.sbatch JOB OUT [WORKER COMMAND...], or OUT -- SCRIPT'S COMMAND..."
[[ -n ${SLURM_JOB_ID:-} ]] || refuse "this is no Slurm job; submit the script with sbatch"
command -v accrual >/dev/null || refuse "accrual is not on PATH; add the package's bin folder to it"
job=$1 out=$2
shift 2
(($#)) || set -- accrual worker
[[ $out == /* ]] || out=$PWD/$out
# One task of an array has the array's own number, under which all tasks would be requeued.
id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# A site's KillOnBadExit, WaitTime or MPI plugin would end all tasks when one dies. Some releases
# of srun do not inherit --cpus-per-task.
srun_flags=(--kill-on-bad-exit=0 --wait=0 --mpi=none --export=ALL
  ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
# Slurm has copied this script only to the first node.
launcher=(bash -c "$(declare -f say run_worker)"$'\nrun_worker "$@"' train.sbatch)
plan_gpus "$@"
set -- "${launcher[@]}" "$@"

signal='' workers='' pauses_to_leave=50
trap 'signal=${signal:-USR1}' USR1
trap 'signal=TERM' TERM INT

private=$out/.slurm-$id
{ mkdir -p "$out" && rm -rf "$private" && mkdir -m 700 "$private"; } ||
  refuse "cannot write in $out; choose an output folder that every node can write in"
trap 'rm -rf "$private"' EXIT

server_flags=("--out=$out" "--listen=${ACCRUAL_LISTEN:-[::]:0}" "--address-file=$private/address" --linger=1e9)
client_variables=("ACCRUAL_SERVER_FILE=$private/address")
unset ACCRUAL_SERVER
make_credentials
if is_on "${ACCRUAL_OVERWRITE:-}"; then overwrite_only_once; fi
updates_before=$(updates)

# After a requeue, the file system may take a while to release a dead node's lock.
ACCRUAL_LOCK_TIMEOUT=${ACCRUAL_LOCK_TIMEOUT:-$((${SLURM_RESTART_COUNT:-0} > 0 ? 120 : 0))} \
  accrual server "${server_flags[@]}" ${job:+-- "$job"} &
server=$!
while [[ -z $signal && ! -s $private/address ]] && is_running "$server"; do pause; done

if [[ -z $signal ]] && is_running "$server"; then
  address=$(<"$private/address")
  say "to watch: env $(printf '%q ' "${client_variables[@]}" accrual status "$address")"
  env "${client_variables[@]}" srun "${srun_flags[@]}" -- "$@" </dev/null &
  workers=$!
  await_end
fi

# Only once: a later signal would cut the checkpoint short. A run that has ended keeps its exit code.
cause=server
if kill -TERM "$server" 2>/dev/null; then cause=workers; fi
cause=${signal:-$cause}
# A signal that interrupts `wait` can lose the code, so it comes only after the end.
while is_running "$server"; do pause; done
code=0
wait "$server" || code=$?
# The server had not begun to catch SIGTERM.
if ((code == 128 + 15)); then code=75; fi

rm -f "$private/address"
stop_workers "$code"
rm -rf "$private"
if ((code == 75)); then after_interruption; fi
exit "$code"
