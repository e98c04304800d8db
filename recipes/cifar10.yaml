# The paper's CIFAR-10 set: ten VGG-16 networks with batch norm, answering 5 of 10. A full run needs a GPU.
#
#   accelerate launch scripts/finetune.py recipes/cifar10.yaml
#   accelerate launch scripts/finetune.py recipes/cifar10.yaml model.particles=1 output_dir=runs/cifar10_single

output_dir: runs/cifar10
seed: 0

data:
  source: uoft-cs/cifar10       # a Hub name, an image folder or a Parquet folder
  augment:
    flip: true
    shift: 0.125                # share of the image's side

model:
  backbone: vgg16
  particles: 10
  image_size: 32

train:
  objective: svgd+              # also: svgd, ensemble, divdis, divreg, adp
  epochs: 100
  batch_size: 128
  lr: 1e-3
  weight_decay: 0.05
  svgd:
    repulsion: 1.5              # larger is more diverse and less accurate
    mix_gradients: true         # standard SVGD; adapters do better without

router:
  policy: subset
  size: 5
