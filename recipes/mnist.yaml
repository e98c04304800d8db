# The paper's MNIST set: 40 four-layer CNNs of 0.31M parameters each, answering 5 of 40.
#
#   accelerate launch scripts/finetune.py recipes/mnist.yaml
#   accelerate launch scripts/finetune.py recipes/mnist.yaml model.particles=1 output_dir=runs/mnist_single

output_dir: runs/mnist
seed: 0

data:
  source: ylecun/mnist          # a Hub name, an image folder or a Parquet folder
  augment:
    shift: 0.07                 # share of the image's side
    rotate: 10                  # degrees
    zoom: 0.1

model:
  backbone: mnist-cnn
  particles: 40
  image_size: 28
  greyscale: true

train:
  objective: svgd+              # also: svgd, ensemble, divdis, divreg, adp
  epochs: 3
  batch_size: 128
  lr: 3e-3
  weight_decay: 0.05
  svgd:
    repulsion: 1.5              # larger is more diverse and less accurate
    mix_gradients: true         # standard SVGD; adapters do better without
  hardening:
    passes: 1
    norm: l2
    epsilon: 2

router:
  policy: subset
  size: 5
  views:
    noise: 0.3                  # on the pixels, in training and in every answer
