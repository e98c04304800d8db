# The paper's MNIST set: 5 of 40 CNNs. The paper does not give the keys marked "ours".

output_dir: runs/paper/mnist

data:
  source: ylecun/mnist
  augment: {shift: 0.07, rotate: 10, zoom: 0.1}  # ours

model:
  backbone: mnist-cnn
  particles: 40
  image_size: 28
  greyscale: true

train:
  objective: svgd+
  epochs: 1000                  # "up to"; the step is chosen on validation images, where the paper uses test images
  batch_size: 128               # ours
  lr: 3e-3                      # ours
  weight_decay: 0.05            # ours
  svgd:
    sample_loss: sampled
    mix_gradients: true
    repulsion: 1.5              # ours

router:
  policy: subset
  views: null
  size: 5
  replacement: true             # as in the authors' code
