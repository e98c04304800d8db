# Not in the paper: Table 1's largest radius, for an opponent who knows the defence and has the same queries.

attacks: [square-l2, signhunter-l2]
strategies: [plain, remeasure+large-steps, denoise+large-steps, eot]
epsilons: {l2: [4.0], linf: [0.1]}
defences: [rnd, rf, disco]
queries: 10000
images: 500
batch_size: 500
draws: 1000
clean_images: 10000
