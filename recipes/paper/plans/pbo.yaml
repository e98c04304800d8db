# Table 12's protocol. Each query takes 1,000 gradients of the surrogate, so the full budget takes very long.

attacks: [pbo]
epsilons: [0.02, 0.04, 0.06, 0.08, 0.1]
defences: [single, rnd, rf, disco]
queries: 10000
images: 500
batch_size: 500
draws: 1000
clean_images: 10000
