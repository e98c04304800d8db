# Table 10's protocol.

attacks: [square-linf]
epsilons: [0.025, 0.05, 0.075, 0.1]
defences: [rnd, rf, disco]
queries: 10000
images: 100
draws: 1000
clean_images: 25000
