# Set `data`, then: wandb sweep sweeps/vae.yaml, and the `wandb agent` command that it prints.
name: lockstep-vae
program: recipes.vae
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/target_speaker_accuracy, goal: maximize}
parameters:
  data: {value: speech/}
  lr: {distribution: log_uniform_values, min: 0.001, max: 0.006}
  lambda_kl: {distribution: log_uniform_values, min: 0.1, max: 1.0}
  disguise: {values: [0.6, 0.9, 1.2]}
  code_size: {values: [16, 32, 64]}
