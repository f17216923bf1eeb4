# Written by accrual: the job as it ran, with every default.
name: "job"
seed: 1
model:
  input: [3]
  layers:
    - linear: {out_features: 2, bias: true}
loss: cross_entropy
data:
  train:
    path: "rows.csv"
  scale: 1
  partition: disjoint_random
  shuffle: true
training:
  epochs: 1
  batch_size: 4
  slots: 1
  consistency: bsp
  reduction: mean
  accrue: true
  staleness_correction: true
  push_every: 1
  push: gradients
  compression: none
  require_exact: false
  precision: fp32
  deterministic: true
optimizer:
  type: sgd
  lr: 0.1
  weight_decay: 0
  decay_biases_and_norms: true
  momentum: 0
  dampening: 0
  nesterov: false
schedule:
  type: constant
  warmup_epochs: 0
checkpoint:
  every_seconds: 30
  keep: 3
folder: "/tmp/rules-0/table/"
