# For the ridge head on fixed features, which `auto` gives few series.
# Set `data`, then: wandb sweep sweeps/classifier-fixed.yaml, and the `wandb agent` command that it prints.
name: lockstep-classifier-fixed
program: recipes.classifier
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 8
metric: {name: val/brier, goal: minimize}
parameters:
  data: {value: traces.npz}
  network: {values: [fixed, rocket]}
  standardise: {values: [training, series]}
  label_smoothing: {values: [0.0, 0.05]}
