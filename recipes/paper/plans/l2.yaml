# Table 1's protocol: score attacks under l2.

attacks: [signhunter-l2, square-l2]
epsilons: [0.8, 1.6, 2.4, 3.2, 4.0]
defences: [single, rnd, rf, disco]
queries: 10000
images: 500
batch_size: 500
draws: 1000
clean_images: 10000
