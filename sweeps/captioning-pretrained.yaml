# For a pretrained encoder, which `auto` gives all sounds.
# Set `data`, then: wandb sweep sweeps/captioning-pretrained.yaml, and the `wandb agent` command that it prints.
name: lockstep-captioning-pretrained
program: recipes.captioning
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/cider_d, goal: maximize}
parameters:
  data: {value: clotho/}
  lr: {distribution: log_uniform_values, min: 0.0005, max: 0.005}
  dropout: {values: [0.0, 0.1, 0.2]}
  label_smoothing: {values: [0.0, 0.1, 0.2]}
  mixup: {values: [0.0, 0.4]}
