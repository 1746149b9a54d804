# Written by `sodasr adapt`. To repeat the run: python basicsr/train.py -opt options.yml
name: adapted
model_type: SODAModel
scale: 2
num_gpu: 0
manual_seed: 0
precision: auto
datasets:
  train:
    name: photos
    type: UnlabeledImageDataset
    dataroot_lq: examples/photos
    lq_size: 24
    batch_size_per_gpu: 8
    num_worker_per_gpu: 0
network_g:
  type: SRVGGNetCompact
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 8
  num_conv: 1
  upscale: 2
  act_type: prelu
path:
  pretrain_network_g: source.pth
train:
  warmup_iter: 20
  teacher:
    weights: source
    views: 1
  pixel_opt:
    type: RectifiedL1Loss
    loss_weight: 1
  low_freq_opt:
    type: WaveletLowLoss
    loss_weight: 1.5
    level: 2
  cross_scale_opt:
    type: L1Loss
    loss_weight: 1
  total_iter: 20
logger:
  print_freq: 50
  save_checkpoint_freq: 200
  use_tb_logger: true
