# Table 3's protocol: a score attack on a few pixels.

attacks: [sparse-rs]
epsilons: [16, 32, 48, 64, 80]
defences: [single, rnd, rf, disco]
queries: 10000
images: 500
batch_size: 500
draws: 1000
clean_images: 10000
