#!/usr/bin/env bash
# One run over as many SLURM jobs as it takes. From the folder that holds accelerate_configs/:
#   sbatch accelerate_configs/slurm.sh /shared/runs/voices -m recipes.vae --data /shared/speech
# The first argument is the run folder, on a shared disk. The rest goes to `accelerate launch`.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -uo pipefail

run=${1:?Give the run folder, then the recipe and its flags}
shift
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# This script runs on the first node, where the process that holds the run folder is. Signalled
# directly, it has all the time that is left to save; the launcher would give it 30 s.
signalled="" requeues=""
stop() {
    signalled=yes requeues=yes
    if read -r _ pid _ host _ < <(cat "$run/.holder" 2>/dev/null; echo) \
        && [[ $host == "$(hostname)" ]] && kill -USR1 "$pid"; then
        return
    fi
    scancel --signal=TERM "$SLURM_JOB_ID"
}
trap stop USR1
# At a preemption or a scancel the run has its own SIGTERM. It must not lose this script meanwhile.
trap signalled=yes TERM

# From SLURM 22.05 to 23.11, srun does not inherit the job's --cpus-per-task.
# The quotes leave SLURM_NODEID for each node's own shell to fill in.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' _ \
    --config_file accelerate_configs/multi_node.yaml \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes $((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1})) \
    --main_process_ip "$first_node" \
    --main_process_port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    "$@" --output "$run" &
step=$!
wait $step
status=$?
while [[ $signalled ]] && kill -0 $step 2>/dev/null; do  # a signal ends a wait early
    wait $step
    status=$?
done

if [[ $requeues && ! -e $run/results.json ]]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
