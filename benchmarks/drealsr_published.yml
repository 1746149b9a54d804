# PSNR, SSIM and LPIPS at x4, from Tables 1 and 2 of Ai et al., CVPR 2024 (arXiv 2303.17783).
# The table has two rows from a bicubic source to each camera; these are the first of each.
tasks:
  panasonic to sony: {source: [31.32, 0.841, 0.314], adapted: [32.24, 0.851, 0.312]}
  sony to panasonic: {source: [30.72, 0.820, 0.372], adapted: [31.40, 0.833, 0.345]}
  olympus to panasonic: {source: [30.49, 0.820, 0.363], adapted: [31.41, 0.832, 0.344]}
  panasonic to olympus: {source: [30.23, 0.812, 0.438], adapted: [31.16, 0.828, 0.386]}
  sony to olympus: {source: [30.48, 0.810, 0.449], adapted: [31.22, 0.828, 0.403]}
  olympus to sony: {source: [30.45, 0.812, 0.323], adapted: [32.13, 0.850, 0.311]}
  bicubic to sony: {source: [31.44, 0.828, 0.373], adapted: [31.61, 0.831, 0.354]}
  bicubic to panasonic: {source: [30.45, 0.808, 0.433], adapted: [30.80, 0.810, 0.372]}
  bicubic to olympus: {source: [30.10, 0.798, 0.480], adapted: [30.42, 0.801, 0.400]}
target_only:
  panasonic: [32.33, 0.845, 0.318]
  sony: [32.71, 0.855, 0.296]
  olympus: [31.67, 0.834, 0.375]
zssr:
  panasonic: [30.42, 0.805, 0.417]
  sony: [31.34, 0.823, 0.344]
  olympus: [30.06, 0.794, 0.455]
