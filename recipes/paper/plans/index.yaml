# What `clip-disco paper NAME` trains and measures. docs/paper.md describes the keys.

# The clean accuracy that the paper lets each baseline lose (its Table 5 and appendix F).
plan_keys:
  mnist: ["noise.drop={rnd: 0.0105, rf: 0.0119}"]
  cifar10: ["noise.drop={rnd: 0.0446, rf: 0.0236}"]
  stl10: ["noise.drop={rnd: 0.0401, rf: 0.0189}"]
  imagenet_clip: [noise.drop=0.01]

experiments:
  - names: [table-1]
    title: Score attacks under l2
    runs:
      - {recipes: [mnist, cifar10], plan: l2}
      - {recipes: [mnist, cifar10], plan: l2, objectives: ensemble, defences: ensemble}
      - {recipes: stl10, plan: l2, keys: &stl10_radii ["epsilons=[1.2, 2.4, 3.6, 4.8, 6.0]"]}
      - {recipes: stl10, plan: l2, keys: *stl10_radii, objectives: ensemble, defences: ensemble}
  - names: [table-2]
    title: Score attacks under l-infinity
    runs:
      - {plan: linf}
      - {plan: linf, objectives: ensemble, defences: ensemble}
  - names: [table-3]
    title: Sparse-RS
    runs:
      - {plan: l0}
      - {plan: l0, objectives: ensemble, defences: ensemble}
  - names: [table-4]
    title: Attacks that see only labels
    runs:
      - {plan: labels}
      - {plan: labels, objectives: ensemble, defences: ensemble}
  - names: [table-5]
    title: Clean accuracy
    runs:
      - {recipes: &cnns [mnist, cifar10, stl10], plan: clean}
      - {recipes: *cnns, plan: clean, objectives: ensemble, defences: ensemble}
  - names: [table-6]
    title: Objectives under l2
    runs:
      - {plan: l2, objectives: &objectives [ensemble, divdis, divreg, svgd+], defences: disco}
  - names: [table-7]
    title: Clean accuracy without and with the sample loss
    runs:
      - {recipes: *cnns, measure: accuracy, objectives: [svgd, svgd+], sizes: [1, 3, 5, 8]}
  - names: [table-8, table-9]
    title: Time and size
    runs:
      - {recipes: *cnns, measure: cost}
  - names: [table-10]
    title: Square against OpenCLIP on ImageNet
    runs:
      - {recipes: imagenet_clip, plan: imagenet}
  - names: [table-11]
    title: Time and size of the adapters
    runs:
      - {recipes: imagenet_clip, measure: cost}
  - names: [table-12]
    title: P-BO, with a separately trained network as its surrogate
    runs:
      - {plan: pbo, surrogate: true}
  - names: [table-13]
    title: Objectives under l-infinity
    runs:
      - {plan: linf, objectives: *objectives, defences: disco}
  - names: [table-14]
    title: Objectives under Sparse-RS
    runs:
      - {plan: l0, objectives: *objectives, defences: disco}
  - names: [table-15]
    title: Objectives under attacks that see only labels
    runs:
      - {plan: labels, objectives: *objectives, defences: disco}
  - names: [table-16]
    title: Subsets of 10 MNIST networks
    runs:
      - {recipes: mnist, particles: 10, sizes: [1, 3, 5, 8], plan: l2, keys: &square [attacks=square-l2],
         objectives: *objectives, defences: disco}
  - names: [table-17]
    title: Subsets of 20 MNIST networks
    runs:
      - {recipes: mnist, particles: 20, sizes: [1, 3, 5, 10], plan: l2, keys: *square,
         objectives: *objectives, defences: disco}
  - names: [table-18]
    title: Subsets of 40 MNIST networks
    runs:
      - {recipes: mnist, sizes: [1, 3, 5, 20, 30], plan: l2, keys: *square, objectives: *objectives, defences: disco}
  - names: [table-19]
    title: Subsets of 10 CIFAR-10 networks
    runs:
      - {sizes: [1, 3, 5, 8], plan: l2, keys: *square, objectives: *objectives, defences: disco}
  - names: [table-20]
    title: Clean accuracy of subsets
    runs:
      - {recipes: mnist, particles: 10, sizes: [1, 3, 5, 8], measure: accuracy, objectives: *objectives}
      - {recipes: mnist, particles: 20, sizes: [1, 3, 5, 10], measure: accuracy, objectives: *objectives}
      - {recipes: mnist, sizes: [1, 3, 5, 20, 30], measure: accuracy, objectives: *objectives}
      - {sizes: [1, 3, 5, 8], measure: accuracy, objectives: *objectives}
      - {recipes: stl10, sizes: 5, measure: accuracy, objectives: *objectives}
  - names: [table-21]
    title: RBC under l2
    runs:
      - {plan: l2, defences: &rbc [rbc, disco]}
  - names: [table-22]
    title: RBC under l-infinity
    runs:
      - {plan: linf, defences: *rbc}
  - names: [table-23]
    title: RBC under Sparse-RS
    runs:
      - {plan: l0, defences: *rbc}
  - names: [table-24]
    title: RBC under attacks that see only labels
    runs:
      - {plan: labels, defences: *rbc}
  - names: [table-25]
    title: ADP under l-infinity
    runs:
      - {plan: linf, keys: ["attacks=[signhunter-linf, square-linf]"], objectives: &adp [adp, svgd+], defences: disco}
  - names: [table-26]
    title: ADP under l2
    runs:
      - {plan: l2, objectives: *adp, defences: disco}
  - names: [table-27]
    title: Clean accuracy of ADP
    runs:
      - {measure: accuracy, objectives: *adp, sizes: 5}
  - names: [figure-2]
    title: An attacker who averages
    runs:
      - {plan: averaging}
  - names: [figure-3, figure-4]
    title: Diversity
    runs:
      - {recipes: *cnns, measure: accuracy, objectives: *objectives, sizes: 5}
  - names: [figure-5]
    title: Five trials
    runs:
      - {plan: l2, keys: [attacks=square-l2, trials=5], defences: [rnd, rf, disco]}
  - names: [figure-6]
    title: Against an adversarially trained model, which --model names
    runs:
      - {plan: l2, keys: *square, defences: [rnd, rf, disco, model]}
  - names: [figure-7]
    title: Against AAA
    runs:
      - {plan: l2, keys: *square, defences: [aaa, disco]}
  - names: [worst-case]
    title: An opponent who knows the defence (not in the paper)
    runs:
      - {recipes: mnist, plan: knowing}
      - {plan: knowing, keys: ["attacks=[square-linf, signhunter-linf]"]}
