# For a pretrained backbone that is tuned, as `auto` does for many photographs.
# Set `data`, then: wandb sweep sweeps/classifier-pretrained.yaml, and the `wandb agent` command that it prints.
name: lockstep-classifier-pretrained
program: recipes.classifier
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/brier, goal: minimize}
parameters:
  data: {value: photos/}
  lr: {distribution: log_uniform_values, min: 0.000005, max: 0.0002}
  weight_decay: {distribution: log_uniform_values, min: 0.01, max: 0.3}
  label_smoothing: {values: [0.0, 0.05, 0.1]}
