# Test the result of soda_swinir.yml with stock BasicSR:
#   python basicsr/test.py -opt options/paper/test_swinir.yml
name: test_paper_swinir
model_type: SwinIRModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  test:
    name: sony
    type: PairedImageDataset
    dataroot_lq: datasets/DRealSR/sony/test_LR
    dataroot_gt: datasets/DRealSR/sony/test_HR
    io_backend: {type: disk}

network_g:
  type: SwinIR
  in_chans: 3
  img_size: 48
  embed_dim: 180
  depths: [6, 6, 6, 6, 6, 6]
  num_heads: [6, 6, 6, 6, 6, 6]
  upsampler: pixelshuffle
  window_size: 8
  mlp_ratio: 2
  upscale: 4

path:
  pretrain_network_g: experiments/paper_swinir/models/net_g_latest.pth
  strict_load_g: true

val:
  save_img: true
  suffix: ~
  metrics:
    psnr: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 4, test_y_channel: true}
    lpips: {type: calculate_lpips, better: lower}
