# MoCo with the plain actor-learner optimizer:
#   lockstep moco --config configs/moco_actor_learner.yaml --env CartPole-v1
actors: 2
passes: 4
optimizer: sgd
lr: 0.01
momentum: 0.9
weight_decay: 1.0e-4
warmup_steps: 0
schedule: multistep
steps: 4000
milestones: [2400, 3200]
decay_rate: 0.1
