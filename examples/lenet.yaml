# A wider LeNet with dropout: 1.7 million parameters, and most of the time in convolutions.
name: lenet
seed: 1
model:
  input: [1, 28, 28]
  layers:
    - conv2d: {name: conv1, out_channels: 32, kernel_size: 5, padding: 2}
    - relu
    - max_pool2d: {kernel_size: 2}
    - conv2d: {name: conv2, out_channels: 64, kernel_size: 5, padding: 2}
    - relu
    - max_pool2d: {kernel_size: 2}
    - flatten
    - linear: {name: fc1, out_features: 512}
    - relu
    - dropout: {p: 0.5}
    - linear: {name: fc2, out_features: 10}
loss: cross_entropy
data:
  root: ${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}
  train: {features: train-images-idx3-ubyte.gz, labels: train-labels-idx1-ubyte.gz}
  validation: {features: t10k-images-idx3-ubyte.gz, labels: t10k-labels-idx1-ubyte.gz}
  scale: 0.00392156862745098  # 1 / 255
training:
  epochs: 3
  batch_size: 64
  slots: 2
optimizer: {type: sgd, lr: 0.05, momentum: 0.9, clip_norm: 2}
schedule: {type: cosine, warmup_epochs: 0.1}
