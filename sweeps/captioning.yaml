# Set `data`, then: wandb sweep sweeps/captioning.yaml, and the `wandb agent` command that it prints.
name: lockstep-captioning
program: recipes.captioning
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/cider_d, goal: maximize}
parameters:
  data: {value: clotho/}
  preset: {value: small}
  lr: {distribution: log_uniform_values, min: 0.0005, max: 0.005}
  dropout: {values: [0.0, 0.1, 0.2]}
  label_smoothing: {values: [0.0, 0.1, 0.2]}
  spec_augment: {values: [0.5, 1.0, 2.0]}
  val_fraction: {value: 0.1}
