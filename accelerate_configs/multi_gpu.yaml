# A process for every GPU of one machine, in bf16. `--num_processes N` on the launcher changes the count.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: gpu
main_process_ip: 127.0.0.1
main_process_port: 0
mixed_precision: bf16
