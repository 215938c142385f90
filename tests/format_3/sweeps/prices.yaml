# What `lockstep tune ./prices.py --output runs/search` searches. `wandb sweep` reads it too.
program: prices.py
command: ["${env}", accelerate, launch, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/loss, goal: minimize}
parameters:
  lr: {distribution: log_uniform_values, min: 0.0001, max: 0.03}
