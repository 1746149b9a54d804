# Written by `sodasr adapt`. To repeat the run: python basicsr/train.py -opt options.yml
name: adapted
model_type: SODAModel
scale: 2
num_gpu: auto
device: cpu
manual_seed: 0
precision: fp32
datasets:
  train:
    name: photos
    type: UnlabeledImageDataset
    dataroot_lq: STORED_ROOT/photos
    lq_size: 24
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
    photo_list: STORED_ROOT/out/.sodasr/networks/df7dfd74f429/463e73df16a4/photos.json
network_g:
  type: SRVGGNetCompact
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 8
  num_conv: 1
  upscale: 2
  act_type: prelu
path:
  pretrain_network_g: STORED_ROOT/source.pth
train:
  warmup_iter: 10
  optim_g:
    type: SOAP
  ema_decay: 0.95
  teacher:
    weights: auto
    views: 1
    correct: true
    least_weight: 0
  pixel_opt:
    type: RectifiedL1Loss
    loss_weight: 1
  cross_scale_opt:
    type: L1Loss
    loss_weight: 1
  total_iter: 12
  strength: 1.0
logger:
  print_freq: 50
  save_checkpoint_freq: 200
  use_tb_logger: true
