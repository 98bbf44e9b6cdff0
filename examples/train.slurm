#!/bin/bash
# A recipe for ddp_training.py on several nodes. It has not been run on a SLURM cluster: adapt it to yours.
# Submit it from the root of the repository, with your Python environment active: sbatch examples/train.slurm
#SBATCH --job-name=worker-cache
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=00:10:00
set -euo pipefail

# This must be on each node's own disk, not on the shared file system. Sites name it differently.
# A later job starts warm if the folder outlives this one and each node gets the same share of the data.
cache_dir="${LOCAL_SCRATCH:-/tmp}/$USER/worker-cache"
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# One torchrun for each node, which starts one rank for each GPU.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
    examples/ddp_training.py --cache-dir "$cache_dir" --workers 3
