#!/usr/bin/env bash
# Trains a job in one allocation: the server on its first node, and a worker in each task.
#
#   sbatch --ntasks 4 --cpus-per-task 8 --time 4:00:00 train.sbatch JOB OUT [WORKER COMMAND...]
#
# A PyTorch script needs no job file: train.sbatch OUT -- python train.py
#
# Every node must see OUT, which may be s3://BUCKET/FOLDER, and `accrual` on PATH. ACCRUAL_* variables
# give further flags, such as ACCRUAL_STANDBYS=1. docs/slurm.md has the rest.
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

# The run from before this job's first start has an older job.yaml. A bucket's files are out of
# sight, so there the mark is made only once the new run has begun.
has_overwritten() { [[ -e $first_start ]] && { $in_bucket || [[ ! $out/job.yaml -ot $first_start ]]; }; }

# A requeued job has its first environment again, but must not discard its own work.
overwrite_only_once() {
  # Slurm also requeues a job whose node failed before this script ran.
  if [[ ${SLURM_RESTART_COUNT:-0} == 0 || ! -e $first_start ]]; then
    if $in_bucket; then rm -f "$first_start"; else touch "$first_start"; fi
  elif has_overwritten; then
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

# Any other job is refused with this setting, before its data is read.
is_external() { [[ -z $job ]] || accrual check --set model.external=true -- "$job" &>/dev/null; }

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
  if is_external; then external=true; fi
  functions=$(declare -f say run_worker gpus_of_task run_team run_on_each_gpu run_task)
  launcher=(bash -c "$functions"$'\nrun_task "$@"' train.sbatch "$bound" "$external")
}

# Runs the second server until its input ends, since srun would turn a SIGTERM into a SIGKILL. Takes
# whether the first has the same node, and the server's arguments.
# shellcheck disable=SC2329  # It runs on that server's node.
run_second_server() {
  local beside_first=$1 name address server stopping=false
  shift
  for name in ACCRUAL_LISTEN ACCRUAL_MONITOR; do
    address=${!name:-}
    if [[ -n $address ]] && $beside_first; then
      export "$name=${address%:*}:0"
    elif [[ -n $address && ! ${address%:*} =~ ^(\[::1?\]|0\.0\.0\.0|127\..*|localhost)$ ]]; then
      export "$name=$HOSTNAME:${address##*:}"
    fi
  done
  trap 'stopping=true' TERM
  ACCRUAL_ADVERTISE='' accrual server "$@" </dev/null &
  server=$!
  while ! $stopping && is_running "$server"; do
    read -r -t 0.2 || (($? > 128)) || break
  done
  # The server takes this and Slurm's own for one signal.
  kill -TERM "$server" 2>/dev/null || true
  while is_running "$server"; do pause; done
  wait "$server"
}

# Replaces its shell, so it runs in the background.
exec_second_server() {
  local node step=() beside_first=true functions
  for node in $(scontrol show hostnames); do
    [[ $node != "$SLURMD_NODENAME" ]] || continue
    # It shares that node with the workers, and the job's options for them do not fit one task.
    unset "${!SLURM_GPU@}" "${!SLURM_TRES@}" "${!SLURM_NTASKS_PER@}" SLURM_{CPUS,MEM}_PER_GPU SLURM_DISTRIBUTION
    step=(srun --overlap --nodes=1 --ntasks=1 "--nodelist=$node" --gres=none --cpu-bind=none
      --job-name=standby --mpi=none --export=ALL --)
    beside_first=false
    break
  done
  functions=$(declare -f is_running pause run_second_server)
  # With --shard, it need not ask the first server, which may be gone.
  ACCRUAL_LISTEN=${ACCRUAL_LISTEN:-[::]:0} exec "${step[@]}" \
    bash -c "$functions"$'\nrun_second_server "$@"' train.sbatch "$beside_first" "${server_flags[@]}" \
    "--standby-for=$first_address" --shard=0 "--peers=$first_address" ${job:+-- "$job"}
}

# Takes 0 for the first server, or 1 for the second. Either may be the primary.
start_server() {
  if (($1 == 0)); then
    if ((restarts[0] > 0)) && has_overwritten; then unset ACCRUAL_OVERWRITE; fi
    # After a requeue, the file system may take a while to release a dead node's lock.
    ACCRUAL_LOCK_TIMEOUT=${ACCRUAL_LOCK_TIMEOUT:-$((${SLURM_RESTART_COUNT:-0} > 0 ? 120 : 0))} \
      accrual server "${server_flags[@]}" "--listen=$listen" ${job:+-- "$job"} &
  else
    if [[ -z $lifeline ]]; then
      exec {second_input}< <(exec sleep infinity)
      lifeline=$!
    fi
    exec_second_server <&"$second_input" &
  fi
  servers[$1]=$!
}

# Whichever server becomes the primary writes this file.
address() { [[ ! -s $private/address ]] || echo "$(<"$private/address")"; }

# Prints which of the two it is.
primary() { if [[ -z $lifeline || $(address) == "$first_address" ]]; then echo 0; else echo 1; fi; }

# Fails unless that server has just ended. Sets codes.
reap() {
  [[ -n ${servers[$1]} ]] && ! is_running "${servers[$1]}" || return 1
  codes[$1]=0
  # A signal that interrupts `wait` can lose the code, so it comes only after the end.
  wait "${servers[$1]}" || codes[$1]=$?
  # The server had not begun to catch SIGTERM.
  if ((codes[$1] == 128 + 15)); then codes[$1]=75; fi
  servers[$1]=''
}

# Starts a server again that has died, or that its twin has replaced. Fails if the run has no server.
tend_servers() {
  local which code
  for which in 0 1; do
    reap "$which" || continue
    code=${codes[which]}
    if ((code > 128 || code == 64)) || [[ $code == 75 && -n $lifeline ]]; then
      if ((restarts[which]++ < ${ACCRUAL_MAX_RESTARTS:-3})); then
        say "a server exited with $code; starting another"
        start_server "$which"
      else
        say "a server exited with $code, and has no restart left; see ACCRUAL_MAX_RESTARTS"
      fi
    elif ((which == $(primary))); then
      has_server=false
    elif ((code != 0)) && ask && [[ -z $ended ]]; then
      say "warning: the standby exited with $code, and the run goes on without one"
    fi
  done
  $has_server && [[ -n ${servers[0]}${servers[1]} ]]
}

all_running() { [[ -z $signal ]] && tend_servers && is_running "$workers"; }

# Sets `ended` to finished or stopped if the run has ended, and its updates once it has begun. The
# folder cannot tell: it may hold an earlier run's summary, and a run that fails at its start writes none.
ask() {
  local status
  status=$(env "${client_variables[@]}" accrual status --json --connect-timeout=2 "$(address)" 2>/dev/null) || true
  if [[ $status =~ \"state\":\"(finished|stopped)\" ]]; then ended=${BASH_REMATCH[1]}; fi
  if [[ $status =~ \"checkpoint\":\{ && $status =~ \"updates\":([0-9]+) ]]; then
    last_updates=${BASH_REMATCH[1]}
    first_updates=${first_updates:-$last_updates}
  fi
}

# As of the run's latest end.
stored_updates() {
  grep -so '"updates": *[0-9]*' "$out/summary.json" | grep -o '[0-9]*$' || echo 0
}

has_updated() {
  if $in_bucket; then
    [[ $last_updates != "$first_updates" ]]
  else
    [[ $(stored_updates) != "$updates_before" ]]
  fi
}

on_begun() {
  if $in_bucket && is_on "${ACCRUAL_OVERWRITE:-}"; then touch "$first_start"; fi
  # No earlier, or it could take over the run that is to be overwritten.
  if [[ $standbys == 1 && -z $ended$signal ]]; then start_server 1; fi
}

# The server outlasts its run, since a task that starts late would otherwise wait for it.
await_end() {
  local begun=false ask_at=$((SECONDS + 1))
  while [[ -z $ended ]] && all_running; do
    pause
    ((SECONDS >= ask_at)) || continue
    ask
    if ! $begun && [[ -n $first_updates ]]; then
      begun=true
      on_begun
    fi
    if $begun; then ask_at=$((SECONDS + 5)); else ask_at=$((SECONDS + 1)); fi
  done
  if $in_bucket && [[ $signal == USR1 ]]; then ask; fi
  # The user's own program may have more to do with the model.
  if [[ $ended == finished ]] && { grep -qsx '  external: true' "$out/job.yaml" || { $in_bucket && is_external; }; }; then
    while all_running; do pause; done
  fi
  while all_running && ((pauses_to_leave-- > 0)); do pause; done
}

# Only once for each: a later signal would cut the checkpoint short.
interrupt_server() {
  if (($1 == 0)); then kill -TERM "${servers[0]}"; else kill -TERM "$lifeline"; fi 2>/dev/null || true
}

# Sets code to the primary's. A run that has ended keeps its exit code.
stop_servers() {
  local which pauses=25
  which=$(primary)
  # The standby first, or it would take over. After Slurm's own SIGTERM, the primary's must not wait.
  interrupt_server $((1 - which))
  while [[ $signal != TERM ]] && is_running "${servers[1 - which]}" && ((pauses-- > 0)); do pause; done
  interrupt_server "$which"
  # Only the primary is waited for, since the other may be frozen.
  while which=$(primary) && is_running "${servers[which]}"; do pause; done
  reap "$which" || true
  code=${codes[which]}
  # Its standby was just taking over.
  if ((code == 64)) && [[ -n $lifeline ]]; then code=75; fi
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
  elif ! has_updated; then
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
standbys=${ACCRUAL_STANDBYS:-0}
[[ $standbys == [01] ]] || refuse "ACCRUAL_STANDBYS must be 0 or 1"
# The token and the server's address go into a folder that all nodes share.
if [[ $out == s3://* ]]; then
  in_bucket=true shared=$PWD remedy="submit the job from a folder"
else
  [[ $out == /* ]] || out=$PWD/$out
  in_bucket=false shared=$out remedy="choose an output folder"
fi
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

signal='' workers='' pauses_to_leave=50 ended='' first_updates='' last_updates=''
servers=('' '') codes=(75 75) restarts=(0 0) has_server=true listen=${ACCRUAL_LISTEN:-[::]:0}
# The process whose end closes the second server's input. Empty until there is such a server.
lifeline=''
trap 'signal=${signal:-USR1}' USR1
trap 'signal=TERM' TERM INT

private=$shared/.slurm-$id first_start=$shared/.slurm-$id.started
{ mkdir -p "$shared" && rm -rf "$private" && mkdir -m 700 "$private"; } ||
  refuse "cannot write in $shared; $remedy that every node can write in"
trap 'rm -rf "$private"' EXIT

server_flags=("--out=$out" "--address-file=$private/address" --linger=1e9)
client_variables=("ACCRUAL_SERVER_FILE=$private/address")
unset ACCRUAL_SERVER
make_credentials
if is_on "${ACCRUAL_OVERWRITE:-}"; then overwrite_only_once; fi
updates_before=$(stored_updates)

start_server 0
while [[ -z $signal && ! -s $private/address ]] && tend_servers; do pause; done

if [[ -z $signal && -s $private/address ]] && is_running "${servers[0]}"; then
  first_address=$(address)
  # Started again, it must be where its standby and the user look for it.
  if [[ -z ${ACCRUAL_ADVERTISE:-} ]]; then listen=${listen%:*}:${first_address##*:}; fi
  say "to watch: env $(printf '%q ' "${client_variables[@]}" accrual status "$first_address")"
  env "${client_variables[@]}" srun "${srun_flags[@]}" -- "$@" </dev/null &
  workers=$!
  await_end
fi

cause=server
if $has_server && { is_running "${servers[0]}" || is_running "${servers[1]}"; }; then cause=workers; fi
cause=${signal:-$cause}
stop_servers

rm -f "$private/address"
stop_workers "$code"
rm -rf "$private"
if ((code == 75)); then after_interruption; fi
exit "$code"
