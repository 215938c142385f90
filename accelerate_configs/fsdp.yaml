# FSDP2 over the GPUs of one machine, for a large captioning decoder. Each of its blocks is a unit.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
gpu_ids: all
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
main_process_port: 0
mixed_precision: bf16
