model: {input: [1, 4, 4], layers: [flatten, linear: {out_features: 2}]}
data: {train: {path: images}, scale: 0.004}
training: {slots: 1, epochs: 1, batch_size: 4}
optimizer: {lr: 0.1}
