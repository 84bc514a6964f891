#!/bin/bash
# Answers a file of requests on every GPU of the job's nodes. A requeued or repeated job resumes.
# Usage: sbatch --nodes=4 batch.sbatch MODEL INPUT.jsonl OUTPUT.jsonl [engine flags]
#SBATCH --job-name=dpmesh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --no-kill
set -euo pipefail

model=${1:?give MODEL INPUT.jsonl OUTPUT.jsonl} input=${2:?give INPUT.jsonl} output=${3:?give OUTPUT.jsonl}
shift 3
[[ -r $input ]] || { echo "cannot read $input" >&2; exit 2; }

port=${SCHEDULER_PORT:-7070}
DPCTL_TOKEN=$(od -An -tx1 -N32 /dev/urandom | tr -d ' \n')
export DPCTL_TOKEN DPCTL_SCHEDULER=$SLURMD_NODENAME:$port
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT

dpctl scheduler --listen "0.0.0.0:$port" &

# When a node fails, the others take its rows.
srun --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
    dpctl up "$model" --join "$DPCTL_SCHEDULER" --log-dir "dpmesh-$SLURM_JOB_ID" "$@" &

# Until a replica is ready, or the scheduler or every node has given up.
dpctl wait --ready 1 --timeout 3600 &
wait -n

dpctl batch "$input" -o "$output"
