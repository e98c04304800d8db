# Table 4's protocol: attacks that see only labels. The radii are those of Table 15.

attacks: [hopskipjump, spaevo]
epsilons: {l2: [0.8, 1.6, 2.4, 3.2, 4.0], l0: [4, 8, 12, 16, 20]}
defences: [single, rnd, rf, disco]
queries: 10000
images: 500
batch_size: 500
draws: 1000
clean_images: 10000
