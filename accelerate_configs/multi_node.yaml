# Two machines of four GPUs, in bf16. Start it on each machine, and add to the launcher's flags:
#   --machine_rank 0 (then 1, ...) --main_process_ip ADDRESS_OF_MACHINE_0
# `num_processes` counts those of all machines. The run's --output must be on a disk that all share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
num_processes: 8
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
