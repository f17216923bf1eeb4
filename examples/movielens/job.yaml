# Predicts whether a user likes a film. prepare.py writes the data; see docs/tables.md.
name: movielens-native
model:
  layers:
    - embedding: {name: ids, dim: 16}
    - linear: {out_features: 64}
    - relu
    - linear: {out_features: 1}
loss: bce_with_logits
data:
  train: {path: ratings.csv}
  label: click
  categorical: [user, age, zip, item, year]
  validation_split: 0.2
training: {epochs: 3, slots: 2, batch_size: 128}
optimizer: {type: adagrad, lr: 0.02}
best: {metric: auc}
