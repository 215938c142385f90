# For the ridge head on a frozen encoder, which `auto` gives sounds.
# Set `data`, then: wandb sweep sweeps/classifier-sounds.yaml, and the `wandb agent` command that it prints.
name: lockstep-classifier-sounds
program: recipes.classifier
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 8
metric: {name: val/brier, goal: minimize}
parameters:
  data: {value: sounds/}
  views: {values: [0, 2, 4]}
  distortion: {values: [0.5, 1.0, 2.0]}
  label_smoothing: {values: [0.0, 0.05]}
