# Set `data`, then: wandb sweep sweeps/retrieval.yaml, and the `wandb agent` command that it prints.
name: lockstep-retrieval
program: recipes.retrieval
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/map_at_r, goal: maximize}
parameters:
  data: {value: products/}
  preset: {value: small}
  lr: {distribution: log_uniform_values, min: 0.0005, max: 0.01}
  loss: {values: [multi-similarity, npair-angular]}
  per_class: {values: [2, 4, 8]}
  warp: {values: [0.0, 0.7, 1.2]}
