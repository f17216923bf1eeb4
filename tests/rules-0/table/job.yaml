model: {input: [3], layers: [linear: {out_features: 2}]}
data: {train: {path: rows.csv}}
training: {slots: 1, epochs: 1, batch_size: 4}
optimizer: {lr: 0.1}
