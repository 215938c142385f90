# For the model on a speech encoder, which `auto` gives sentences.
# Set `data`, then: wandb sweep sweeps/vae-pretrained.yaml, and the `wandb agent` command that it prints.
name: lockstep-vae-pretrained
program: recipes.vae
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/loss, goal: minimize}
parameters:
  data: {value: speech/}
  lr: {distribution: log_uniform_values, min: 0.0007, max: 0.005}
  weight_decay: {distribution: log_uniform_values, min: 0.02, max: 0.3}
  code_size: {values: [32, 64, 96]}
