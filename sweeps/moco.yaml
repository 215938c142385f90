# Set `data`, then: wandb sweep sweeps/moco.yaml, and the `wandb agent` command that it prints.
# The metric needs some images with classes. val/loss cannot compare temperatures or crops.
name: lockstep-moco
program: recipes.moco
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/knn_accuracy, goal: maximize}
parameters:
  data: {value: images/}
  lr: {distribution: log_uniform_values, min: 0.002, max: 0.02}
  temperature: {values: [0.07, 0.1, 0.2]}
  min_crop: {values: [0.2, 0.35, 0.6]}
  key_momentum: {values: [0.99, 0.996]}
