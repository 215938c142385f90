# For fixed features beside a network, which `auto` gives many series.
# Set `data`, then: wandb sweep sweeps/classifier-blend.yaml, and the `wandb agent` command that it prints.
name: lockstep-classifier-blend
program: recipes.classifier
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/brier, goal: minimize}
parameters:
  data: {value: traces.npz}
  network: {value: blend}
  lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  width: {values: [16, 32, 64]}
  distortion: {values: [0.0, 1.0, 2.0]}
