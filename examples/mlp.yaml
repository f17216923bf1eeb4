# Two hidden layers: 1.9 million parameters and little compute, so the exchange shows.
name: mlp
seed: 1
model:
  input: [1, 28, 28]
  layers:
    - flatten
    - linear: {name: fc1, out_features: 1024}
    - relu
    - linear: {name: fc2, out_features: 1024}
    - relu
    - linear: {name: fc3, out_features: 10}
loss: cross_entropy
data:
  root: ${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}
  train: {features: train-images-idx3-ubyte.gz, labels: train-labels-idx1-ubyte.gz}
  validation: {features: t10k-images-idx3-ubyte.gz, labels: t10k-labels-idx1-ubyte.gz}
  scale: 0.00392156862745098  # 1 / 255
training:
  epochs: 5
  batch_size: 64
  slots: 2
optimizer: {type: sgd, lr: 0.05, momentum: 0.9, clip_norm: 2}
schedule: {type: cosine, warmup_epochs: 0.1}
