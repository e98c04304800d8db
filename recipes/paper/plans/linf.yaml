# Table 2's protocol: score attacks under l-infinity.

attacks: [nes-linf, signhunter-linf, square-linf]
epsilons: [0.02, 0.04, 0.06, 0.08, 0.1]
defences: [single, rnd, rf, disco]
queries: 10000
images: 500
batch_size: 500
draws: 1000
clean_images: 10000
