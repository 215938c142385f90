# Set `data`, then: wandb sweep sweeps/classifier.yaml, and the `wandb agent` command that it prints.
name: lockstep-classifier
program: recipes.classifier
command: ["${env}", accelerate, launch, --module, "${program}", "${args}"]
method: bayes
run_cap: 20
metric: {name: val/brier, goal: minimize}
parameters:
  data: {value: traces.npz}
  lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  weight_decay: {distribution: log_uniform_values, min: 0.01, max: 0.3}
  width: {values: [16, 32, 64]}
  distortion: {values: [0.0, 1.0, 2.0]}
  val_fraction: {value: 0.2}
