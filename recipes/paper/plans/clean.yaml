# Table 5's protocol: every defence's clean accuracy, with the least attack that a plan allows.

attacks: [square-linf]
defences: [single, rnd, rf, ensemble, disco]
queries: 1
images: 1
draws: 1000
clean_images: 10000
