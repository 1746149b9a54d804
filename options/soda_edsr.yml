# Adapt EDSR-baseline, once you have named its checkpoint:
#   python basicsr/train.py -opt options/soda_edsr.yml
# Change the lines marked <-. docs/options.md describes every option.
#
# From the paper: WAT, the EMA teacher, its self-ensemble and confidence, and Eq. 8-9. Ours: the degradation estimate,
# the training pairs (cross_scale_opt), corrected pseudo-labels, SOAP, and all the values.
# options/paper/ has the paper alone, with its published values.
name: soda_edsr
model_type: SODAModel
scale: 4  # <- the network's scale
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: UnlabeledImageDataset
    dataroot_lq: examples/photos  # <- your photos
    lq_size: 24
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val:  # <- your test pairs; without any, delete this block and `val` below
    name: demo
    type: PairedPhotoDataset
    dataroot_lq: examples/photos
    dataroot_gt: examples/truth

network_g:  # <- your network
  type: EDSR
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 64
  num_block: 16
  res_scale: 1
  upscale: 4

path:
  pretrain_network_g: pretrained/edsr_baseline_x4.pth  # <- your checkpoint

network_wat: {type: WATArch}  # Eq. 1-3

train:
  total_iter: 300
  warmup_iter: 10
  optim_g: {type: SOAP}
  ema_decay: 0.95  # Eq. 4
  # Eq. 6-7; `uncertainty: gumbel` adds Eq. 5, at five times the passes.
  teacher: {weights: auto, views: 8, uncertainty: views, correct: true, least_weight: 0.05}
  # Eq. 8. `auto` is least_weight, or up to 0.85 for a source that was trained on a real camera's pairs.
  pixel_opt: {type: RectifiedL1Loss, loss_weight: auto}
  low_freq_opt: {type: WaveletLowLoss, loss_weight: 0.005, level: 2}  # Eq. 9, against the deconvolved LQ
  # Pairs synthesized with the estimated degradation. `auto` is 1, or as low as 0.15 for such a source.
  cross_scale_opt: {type: L1Loss, loss_weight: auto}

# For the default preset of `sodasr adapt`, delete `network_wat` and make the block above read:
# train:
#   total_iter: 300
#   warmup_iter: 10
#   optim_g: {type: SOAP}
#   ema_decay: 0.95
#   teacher: {weights: auto, views: 1, correct: true}
#   pixel_opt: {type: RectifiedL1Loss, loss_weight: auto}
#   cross_scale_opt: {type: L1Loss, loss_weight: auto}

val:
  val_freq: 150
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 4, test_y_channel: true}

logger:
  print_freq: 50
  save_checkpoint_freq: 150
  use_tb_logger: true
