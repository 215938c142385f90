# For the ridge head on a frozen backbone, which `auto` gives few photographs.
# Set `data`, then: wandb sweep sweeps/classifier-images.yaml, and the `wandb agent` command that it prints.
name: lockstep-classifier-images
program: recipes.classifier
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 8
metric: {name: val/brier, goal: minimize}
parameters:
  data: {value: photos/}
  image_size: {values: [112, 168, 224]}
  views: {values: [0, 2, 6]}
  label_smoothing: {values: [0.0, 0.05]}
