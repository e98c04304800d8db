# The robust accuracies, in percent, that the Disco paper reports. A set's row is named by its objective and subset size.
# Table 4 and a part of Table 25 were not legible in our copy of the paper.

tables:
  table-1:
    - recipe: mnist
      attack: signhunter-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        single: [96.8, 56.6, 11, 2, 0]
        ensemble(ensemble): [98.6, 93.2, 56.6, 13.8, 3]
        rnd: [99.76, 94.19, 78.04, 63.03, 49.47]
        rf: [99.98, 99.68, 96.95, 86.69, 70.48]
        disco(svgd+) 5: [100, 99.99, 99.78, 99.78, 99.25]
    - recipe: mnist
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        single: [81.4, 7, 0, 0, 0]
        ensemble(ensemble): [95.2, 38.8, 0.8, 0, 0]
        rnd: [99.42, 92.95, 77.31, 60.59, 45.12]
        rf: [99.99, 99.59, 95.19, 83.54, 68.79]
        disco(svgd+) 5: [100, 99.76, 97.46, 88.98, 77.75]
    - recipe: cifar10
      attack: signhunter-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        single: [0.2, 0, 0, 0, 0]
        ensemble(ensemble): [15.6, 1.2, 0.2, 0.2, 0.2]
        rnd: [99.93, 98.7, 93.75, 84.1, 73.81]
        rf: [99.98, 99.2, 94.24, 85.2, 75.14]
        disco(svgd+) 5: [99.96, 99.25, 97.61, 93.63, 90.24]
    - recipe: cifar10
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        single: [0.2, 0, 0, 0, 0]
        ensemble(ensemble): [7.8, 0, 0, 0, 0]
        rnd: [99.03, 87.49, 68.68, 49.41, 34.73]
        rf: [99.5, 91.14, 72.34, 52.31, 39.59]
        disco(svgd+) 5: [99.56, 95.62, 87.07, 76.5, 65.76]
    - recipe: stl10
      attack: signhunter-l2
      radii: [1.2, 2.4, 3.6, 4.8, 6]
      figures:
        single: [27, 2.8, 0.6, 0, 0]
        ensemble(ensemble): [46.2, 11.4, 3, 1, 0.6]
        rnd: [99.98, 99.68, 98.92, 97.19, 92.74]
        rf: [99.99, 99.63, 99.21, 97.2, 93.86]
        disco(svgd+) 5: [99.99, 99.96, 99.8, 99.39, 98.75]
    - recipe: stl10
      attack: square-l2
      radii: [1.2, 2.4, 3.6, 4.8, 6]
      figures:
        single: [24.6, 1.8, 0.6, 0, 0]
        ensemble(ensemble): [43, 6.6, 1, 0.4, 0.2]
        rnd: [99.93, 98.63, 94.32, 87.8, 80.78]
        rf: [99.88, 99.44, 97.53, 95.06, 89.67]
        disco(svgd+) 5: [99.97, 99.74, 98.76, 96.86, 93.86]
  table-2:
    - recipe: cifar10
      attack: nes-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        single: [82.8, 62, 41.2, 26.8, 15.4]
        ensemble(ensemble): [91.2, 76.6, 58.6, 45, 31.6]
        rnd: [99.69, 96.03, 90.94, 84.75, 77.83]
        rf: [99.5, 95.57, 88.69, 85.55, 79.86]
        disco(svgd+) 5: [99.7, 97.93, 94.39, 90.5, 86.77]
    - recipe: cifar10
      attack: signhunter-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        single: [1.8, 0, 0, 0, 0]
        ensemble(ensemble): [29.46, 0.6, 0, 0, 0]
        rnd: [99.98, 98.27, 88.97, 75.63, 63.73]
        rf: [99.99, 98.51, 87.38, 72.23, 61.5]
        disco(svgd+) 5: [99.97, 98.95, 95.56, 90.7, 84.22]
    - recipe: cifar10
      attack: square-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        single: [2.2, 0, 0, 0, 0]
        ensemble(ensemble): [28.8, 1.2, 0.2, 0.2, 0.2]
        rnd: [99.96, 90.43, 63.68, 39.44, 22.06]
        rf: [99.92, 88.97, 63.4, 40.25, 25.03]
        disco(svgd+) 5: [99.97, 96.91, 86.52, 70.22, 55.77]
  table-3:
    - recipe: cifar10
      attack: sparse-rs
      radii: [16, 32, 48, 64, 80]
      figures:
        single: [0, 0, 0, 0, 0]
        ensemble(ensemble): [1.6, 0, 0, 0, 0]
        rnd: [45.27, 23.77, 15.88, 11.98, 8.53]
        rf: [38.68, 24.35, 20.66, 15.89, 14.73]
        disco(svgd+) 5: [63.85, 47.84, 41.59, 36.81, 31.24]
  table-6:
    - recipe: cifar10
      attack: signhunter-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(ensemble) 5: [99.69, 97.72, 93.49, 89.22, 81.55]
        disco(divdis) 5: [99.87, 98.74, 95.32, 91.97, 85.6]
        disco(divreg) 5: [99.96, 99.07, 96.38, 91.42, 86.95]
        disco(svgd+) 5: [99.96, 99.25, 97.61, 93.63, 90.24]
    - recipe: cifar10
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(ensemble) 5: [98.2, 87.9, 76.9, 63.5, 52.2]
        disco(divdis) 5: [99.1, 94.1, 82.7, 70.4, 56.4]
        disco(divreg) 5: [99.2, 90.9, 76.3, 64.6, 51.6]
        disco(svgd+) 5: [99.56, 95.62, 87.07, 76.5, 65.76]
  table-10:
    - recipe: imagenet_clip
      attack: square-linf
      radii: [0.025, 0.05, 0.075, 0.1]
      figures:
        rnd: [83.39, 61.95, 43.37, 24.89]
        rf: [86.45, 65.1, 51.14, 35.83]
        disco(svgd+) 2: [90.76, 72.51, 56.17, 45.4]
  table-12:
    - recipe: cifar10
      attack: pbo
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        single: [0, 0, 0, 0, 0]
        rnd: [70.33, 31.47, 15.75, 7.23, 6.65]
        rf: [66.43, 28.04, 13.67, 8.34, 6.21]
        disco(svgd+) 5: [79.98, 47.94, 29.8, 18.08, 12.16]
  table-13:
    - recipe: cifar10
      attack: nes-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        disco(ensemble) 5: [98.82, 95.32, 89.77, 85.43, 81.11]
        disco(divdis) 5: [99.51, 98.5, 95.05, 92.64, 88.54]
        disco(divreg) 5: [99.45, 97.54, 92.94, 89.53, 84.65]
        disco(svgd+) 5: [99.7, 97.93, 94.39, 90.5, 86.77]
    - recipe: cifar10
      attack: signhunter-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        disco(ensemble) 5: [99.88, 96.95, 90.03, 81.75, 73.79]
        disco(divdis) 5: [99.88, 98.11, 92.83, 84.97, 77.44]
        disco(divreg) 5: [99.98, 98.3, 90.13, 77.4, 64.86]
        disco(svgd+) 5: [99.97, 98.95, 95.56, 90.7, 84.22]
    - recipe: cifar10
      attack: square-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        disco(ensemble) 5: [99.77, 91.08, 71.69, 52.67, 39.69]
        disco(divdis) 5: [99.96, 96.85, 85.23, 67.96, 52.29]
        disco(divreg) 5: [99.99, 96.06, 83.1, 64.1, 48.63]
        disco(svgd+) 5: [99.97, 96.91, 86.52, 70.22, 55.77]
  table-14:
    - recipe: cifar10
      attack: sparse-rs
      radii: [16, 32, 48, 64, 80]
      figures:
        disco(ensemble) 5: [50.12, 36.82, 25.97, 23.16, 19.06]
        disco(divdis) 5: [57.94, 41.2, 35.15, 29.75, 25.59]
        disco(divreg) 5: [61.38, 44.95, 39.17, 32.62, 28]
        disco(svgd+) 5: [63.85, 47.84, 41.59, 36.81, 31.24]
  table-15:
    - recipe: cifar10
      attack: hopskipjump
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(ensemble) 5: [99.82, 99.12, 97.94, 96.95, 96.31]
        disco(divdis) 5: [99.94, 99.59, 98.94, 98.04, 97.33]
        disco(divreg) 5: [99.98, 99.25, 98.26, 97.39, 96.41]
        disco(svgd+) 5: [99.94, 99.4, 98.77, 98.04, 97.43]
    - recipe: cifar10
      attack: spaevo
      radii: [4, 8, 12, 16, 20]
      figures:
        disco(ensemble) 5: [92.07, 91.79, 91.69, 91.67, 91.66]
        disco(divdis) 5: [93.68, 93.3, 93.1, 93.07, 92.97]
        disco(divreg) 5: [93.9, 93.53, 93.42, 93.35, 93.32]
        disco(svgd+) 5: [96.17, 95.99, 95.94, 95.88, 95.84]
  table-16:
    - recipe: mnist
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(ensemble) 1: [98.4, 91.9, 87.1, 82, 74.6]
        disco(divdis) 1: [98.3, 92.9, 86.6, 78.9, 70.9]
        disco(divreg) 1: [96.1, 88.5, 80.9, 72.5, 66.5]
        disco(svgd+) 1: [98.7, 94.4, 89.3, 86, 80]
        disco(ensemble) 3: [99.9, 98.7, 91.6, 78.7, 68]
        disco(divdis) 3: [99.8, 97.6, 87.8, 76.9, 62.5]
        disco(divreg) 3: [99.8, 85.5, 88.1, 77.6, 69.1]
        disco(svgd+) 3: [99.9, 99.6, 95.4, 83.3, 70.3]
        disco(ensemble) 5: [100, 98.6, 90.5, 74.4, 55.8]
        disco(divdis) 5: [99.8, 96.3, 85, 71.6, 57]
        disco(divreg) 5: [99.9, 94.4, 83.8, 72.1, 60]
        disco(svgd+) 5: [100, 99.4, 95.3, 81.1, 63.8]
        disco(ensemble) 8: [100, 98.5, 90.3, 73.5, 54.2]
        disco(divdis) 8: [99.5, 94.3, 82.6, 67.1, 53.5]
        disco(divreg) 8: [99.9, 93.2, 80.7, 72.3, 59.7]
        disco(svgd+) 8: [100, 99.4, 95.3, 81.1, 63.8]
  table-17:
    - recipe: mnist
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(ensemble) 1: [99.2, 96.1, 91.6, 85.1, 75.4]
        disco(divdis) 1: [99, 95.5, 91.1, 82.7, 74.5]
        disco(divreg) 1: [96.5, 91.8, 83.7, 76.8, 68.6]
        disco(svgd+) 1: [99.4, 97.3, 94.2, 90.2, 83.5]
        disco(ensemble) 3: [100, 99.5, 95.4, 85.7, 70.8]
        disco(divdis) 3: [100, 97.8, 89.9, 79.3, 66.5]
        disco(divreg) 3: [100, 97, 91.1, 83.9, 76.5]
        disco(svgd+) 3: [100, 99.8, 98.1, 90.5, 78.8]
        disco(ensemble) 5: [100, 99.3, 93.2, 77.5, 62.8]
        disco(divdis) 5: [99.8, 97.5, 90.6, 76.8, 60.4]
        disco(divreg) 5: [99.9, 97.8, 90.6, 76.8, 60.4]
        disco(svgd+) 5: [100, 99.4, 94.8, 85.1, 70]
        disco(ensemble) 10: [99.9, 98.2, 86.5, 67.1, 46]
        disco(divdis) 10: [99.7, 93.1, 79.1, 65, 50.1]
        disco(divreg) 10: [99.9, 94, 83, 72.9, 62.6]
        disco(svgd+) 10: [100, 99.5, 95, 76.8, 60]
  table-18:
    - recipe: mnist
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(ensemble) 1: [99.6, 97.3, 93.4, 89, 80.2]
        disco(divdis) 1: [99.6, 97.4, 93.9, 88.1, 82.6]
        disco(divreg) 1: [99.2, 96.2, 91.8, 84.3, 77.4]
        disco(svgd+) 1: [99.7, 98.9, 97.2, 93.5, 88.2]
        disco(ensemble) 3: [100, 99.4, 94.2, 85.2, 74.6]
        disco(divdis) 3: [100, 98.6, 93.8, 83.7, 73.1]
        disco(divreg) 3: [100, 99, 93, 79.7, 67.6]
        disco(svgd+) 3: [100, 99.8, 98, 91.4, 77.8]
        disco(ensemble) 5: [100, 99.5, 95.8, 84.9, 70.8]
        disco(divdis) 5: [100, 98.6, 94.3, 79.9, 68.9]
        disco(divreg) 5: [100, 98.4, 90.5, 79.5, 67.9]
        disco(svgd+) 5: [100, 99.8, 97.9, 90.1, 76.5]
        disco(ensemble) 20: [100, 97.6, 86.4, 68, 49]
        disco(divdis) 20: [99.8, 95.9, 85.5, 72.2, 54.8]
        disco(divreg) 20: [99.7, 96.1, 83.3, 67, 51.3]
        disco(svgd+) 20: [100, 99.3, 94.4, 77.5, 56.8]
        disco(ensemble) 30: [99.9, 96.8, 81.2, 60.6, 40]
        disco(divdis) 30: [99.9, 95.9, 80, 64.9, 46.9]
        disco(divreg) 30: [99.5, 93.9, 77.3, 59.7, 43.2]
        disco(svgd+) 30: [100, 98.6, 91.9, 70.4, 52.2]
  table-19:
    - recipe: cifar10
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(ensemble) 1: [90, 83.6, 75.4, 64.2, 55.1]
        disco(divdis) 1: [95.1, 90.1, 82.6, 72, 59.1]
        disco(divreg) 1: [90.6, 86.2, 79.5, 69.6, 59.5]
        disco(svgd+) 1: [90.2, 86.9, 82.2, 75.2, 67.6]
        disco(ensemble) 3: [97.1, 88.3, 78.6, 67.4, 55.4]
        disco(divdis) 3: [99.2, 96.1, 86.2, 75.8, 62.1]
        disco(divreg) 3: [99.6, 93.5, 84.3, 72.1, 60.3]
        disco(svgd+) 3: [99.8, 96.7, 90, 82.2, 72.6]
        disco(ensemble) 5: [97.7, 89, 76.1, 63.1, 52.3]
        disco(divdis) 5: [99, 93.9, 83, 70.8, 55.7]
        disco(divreg) 5: [99, 91.6, 78.5, 65.3, 53.6]
        disco(svgd+) 5: [99.6, 95.6, 87.1, 76.5, 65.8]
        disco(ensemble) 8: [98.2, 87.9, 76.9, 63.5, 52.2]
        disco(divdis) 8: [99.1, 94.1, 82.7, 70.4, 56.4]
        disco(divreg) 8: [99.2, 90.9, 76.3, 64.6, 51.6]
        disco(svgd+) 8: [99.7, 96, 86.2, 76.2, 66]
  table-21:
    - recipe: cifar10
      attack: signhunter-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        rbc: [25.86, 10.34, 3.55, 1.79, 1.18]
        disco(svgd+) 5: [99.96, 99.25, 97.61, 93.63, 90.24]
    - recipe: cifar10
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        rbc: [8.64, 2.65, 0.95, 0.28, 0.05]
        disco(svgd+) 5: [99.56, 95.62, 87.07, 76.5, 65.76]
  table-22:
    - recipe: cifar10
      attack: nes-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        rbc: [94.06, 86.07, 79.08, 76.03, 73.34]
        disco(svgd+) 5: [99.7, 97.93, 94.39, 90.5, 86.77]
    - recipe: cifar10
      attack: signhunter-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        rbc: [29.69, 6.99, 3.75, 0.93, 0.53]
        disco(svgd+) 5: [99.97, 98.95, 95.56, 90.7, 84.22]
    - recipe: cifar10
      attack: square-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        rbc: [37.4, 6.32, 2.63, 0.1, 0.1]
        disco(svgd+) 5: [99.97, 96.91, 86.52, 70.22, 55.77]
  table-23:
    - recipe: cifar10
      attack: sparse-rs
      radii: [16, 32, 48, 64, 80]
      figures:
        rbc: [0.43, 0.29, 0.2, 0.17, 0.01]
        disco(svgd+) 5: [63.85, 47.84, 41.59, 36.81, 31.24]
  table-24:
    - recipe: cifar10
      attack: hopskipjump
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        rbc: [94.44, 79.24, 61.47, 57.54, 57.89]
        disco(svgd+) 5: [99.94, 99.4, 98.77, 98.04, 97.43]
    - recipe: cifar10
      attack: spaevo
      radii: [4, 8, 12, 16, 20]
      figures:
        rbc: [55.21, 31.18, 16.16, 8.29, 8.29]
        disco(svgd+) 5: [96.17, 95.99, 95.94, 95.88, 95.84]
  table-25:
    - recipe: cifar10
      attack: square-linf
      radii: [0.02, 0.04, 0.06, 0.08, 0.1]
      figures:
        disco(adp) 5: [99.99, 96.31, 83.99, 65.28, 50.41]
        disco(svgd+) 5: [99.97, 96.91, 86.52, 70.22, 55.77]
  table-26:
    - recipe: cifar10
      attack: signhunter-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(adp) 5: [99.98, 99.62, 97.54, 94.06, 89.07]
        disco(svgd+) 5: [99.96, 99.24, 97.61, 93.63, 90.24]
    - recipe: cifar10
      attack: square-l2
      radii: [0.8, 1.6, 2.4, 3.2, 4]
      figures:
        disco(adp) 5: [99.91, 97.12, 87.71, 76.35, 63.81]
        disco(svgd+) 5: [99.56, 95.62, 87.07, 76.5, 65.76]
