# For a pretrained backbone, which `auto` gives photographs.
# Set `data`, then: wandb sweep sweeps/retrieval-pretrained.yaml, and the `wandb agent` command that it prints.
name: lockstep-retrieval-pretrained
program: recipes.retrieval
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/map_at_r, goal: maximize}
parameters:
  data: {value: products/}
  lr: {distribution: log_uniform_values, min: 0.00001, max: 0.001}
  loss: {values: [multi-similarity, npair-angular]}
  per_class: {values: [2, 4, 8]}
