# Figure 2's protocol: the attacker averages ten answers, and has ten times the queries.

attacks: [signhunter-l2, square-l2, signhunter-linf, square-linf]
strategies: [plain, eot-long]
eot: {samples: 10}
epsilons: {l2: [0.8, 1.6, 2.4, 3.2, 4.0], linf: [0.02, 0.04, 0.06, 0.08, 0.1]}
defences: [rnd, rf, disco]
queries: 10000
images: 500
batch_size: 500
draws: 1000
clean_images: 10000
